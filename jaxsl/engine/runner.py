"""Runs chains of jobs on any share of the replicates, and chooses how each job is compiled."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from concurrent.futures import wait
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsl.engine import chunks, compiling
from jaxsl.engine.host import HostStage
from jaxsl.engine.job import Job
from jaxsl.engine.numbers import Evenly, Listed
from jaxsl.engine.program import Fused
from jaxsl.engine.record import Share
from jaxsl.engine.stage import Stage
from jaxsl.engine.stepwise import SharedDraws, Stepwise, count_uses
from jaxsl.engine.tallies import GROUPS, Tallies, merge
from jaxsl.runtime import devices
from jaxsl.runtime.effort import Effort
from jaxsl.runtime.lazy import LazyList
from jaxsl.runtime.memory import ran_out
from jaxsl.runtime.pytrees import runs_on_host, signature

Jobs = Sequence[Job] | LazyList[Any]

_LONGEST_STEPWISE = 2**15  # replicates. Steps that are called from Python run up to half slower than one program
_LEAST_STEPWISE_CHUNK = 8  # where fewer fit in memory, the one program is planned more exactly
_DECLINED_SHARE = 1 / 16  # a guess at the part of a run that reaches a fallback
_OUTGROWN = 4  # a fallback that is given this many times what it was planned for gets larger chunks


def start_chains(chains: Sequence[Jobs], replicates: int, chunk_size: int | None) -> list["Chain"]:
    """Compile the first job of each. They are one study, so a program that they share runs for them all."""
    uses = count_uses(jobs[0] for jobs in chains) + Counter(signature(jobs[0]) for jobs in chains)
    started = [Chain(jobs, replicates, chunk_size, uses) for jobs in chains]
    wait(compiling.unfinished.copy())
    return started


class _Link(NamedTuple):
    """The stage that runs one job of a chain, and what its chunks were planned for."""

    stage: Stage | HostStage
    at_once: int
    """The most replicates that it is expected to be given in one call."""
    limit: int | None


class Chain:
    """Jobs that give the same answers, fastest first. Each is compiled only when a replicate reaches it."""

    def __init__(self, jobs: Jobs, replicates: int, chunk_size: int | None, uses: Counter[Hashable]) -> None:
        self._jobs, self._limit, self._uses = jobs, chunk_size, uses
        self._replicates, self.fitted_by = replicates, Counter[str]()
        self._stages: list[Stage | HostStage] = []  # also those that were replaced, which still hold tallies
        self._links: dict[int, _Link] = {}
        self._link(0, replicates, chunk_size)

    @property
    def first_job(self) -> Job:
        return self._jobs[0]

    @property
    def quantum(self) -> int:
        return self._links[0].stage.quantum

    def advance(self, share: Share, seed: int, shared: SharedDraws | None = None) -> None:
        position, waiting, shared = 0, share, shared or SharedDraws()
        while waiting.size:
            if position:
                self._prepare_fallback(position, waiting.size)
            stage, at_once, _ = self._links[position]
            try:
                declined = stage.advance(waiting, seed, shared)
                self.fitted_by += Counter(self._jobs[position].fitted_by(waiting.size - declined.size))
                waiting, position = declined, position + 1
            except (jax.errors.JaxRuntimeError, MemoryError) as error:
                if not ran_out(error) or not isinstance(stage, Stage) or stage.chunk.size == 1:
                    raise
                self._link(position, at_once, stage.chunk.size // 2)

    def _prepare_fallback(self, position: int, count: int) -> None:
        """A fallback is slow, so its chunks should be no larger than the `count` of replicates that reach it.

        A CPU is busy with one replicate per group. A GPU needs many, so there the chunks grow with the count, in steps
        that are far apart because each is a compilation.
        """
        wanted = GROUPS if devices.on_cpu() else max(GROUPS, 4 ** math.ceil(math.log2(count) / 2))
        link = self._links.get(position)
        if link is None or wanted > _OUTGROWN * max(link.at_once, GROUPS):
            self._link(position, min(wanted, self._replicates), link.limit if link else self._limit)

    def _link(self, position: int, at_once: int, limit: int | None) -> None:
        job = self._jobs[position]
        if runs_on_host(job):
            stage = HostStage(job)
        elif stepwise := self._stepwise(job, self._replicates * (_DECLINED_SHARE if position else 1), at_once, limit):
            stage = Stage(job, stepwise)
        else:
            chunk = chunks.plan(chunks.measure(signature(job)), at_once, limit)
            stage = Stage(job, Fused(job, chunk, devices.local_devices(), Listed if position else Evenly))
        self._stages.append(stage)
        self._links[position] = _Link(stage, at_once, limit)

    def _stepwise(self, job: Job, replicates: float, at_once: int, limit: int | None) -> Stepwise | None:
        """Unless the job has so much to do that one optimised program would repay its compiling."""
        if not devices.on_one_cpu() or replicates > _LONGEST_STEPWISE:
            return None
        (device,) = devices.local_devices()
        first = getattr(self._stages[0], "program", None) if self._stages else None
        chunk = chunks.for_short_run(at_once, limit)
        program = Stepwise(job, chunk, device, first if isinstance(first, Stepwise) and job is not first.job else None)
        work = program.work * max(replicates / program.chunk.size, 1) * max(self._uses[signature(job)], 1)
        if Effort.for_work(work, program.operations) is Effort.FULL:
            return None
        if (most := chunks.with_room(chunk, program.largest)) < chunk.size:
            return self._stepwise(job, replicates, at_once, most) if most >= _LEAST_STEPWISE_CHUNK else None
        program.compile(replicates, self._uses)
        return program

    def tallies(self) -> Tallies:
        """NumPy tallies with a first axis over the groups."""
        with np.errstate(all="ignore"):
            return merge(stage.tallies() for stage in self._stages)

    def kept(self) -> Any:
        """What the jobs keep, with a first axis over replicates in order."""
        if not (parts := [part for stage in self._stages for part in stage.kept]):
            return None
        numbers, rows = zip(*parts, strict=True)
        order = np.argsort(np.concatenate(numbers))
        return jax.tree.map(lambda *parts: np.concatenate(parts)[order], *rows)
