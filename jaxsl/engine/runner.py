"""Runs chains of jobs on any set of replicate numbers, on every device and core, and holds their tallies."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import wait
from typing import Any

import jax
import numpy as np

from jaxsl.core.cores import cpu_cores, side_by_side
from jaxsl.core.effort import Effort
from jaxsl.core.lazy import LazyList
from jaxsl.core.memory import ran_out
from jaxsl.core.precision import full_precision
from jaxsl.core.trees import runs_on_host, signature
from jaxsl.engine import chunks, compiling
from jaxsl.engine.host import HostStage
from jaxsl.engine.job import NO_REPLICATE, Job
from jaxsl.engine.program import Fused
from jaxsl.engine.stepwise import SharedDraws, Stepwise, count_uses
from jaxsl.engine.tallies import GROUPS, Tallies, merge, take

Jobs = Sequence[Job] | LazyList[Any]

_LONGEST_STEPWISE = 2**15  # replicates. Steps that are called from Python run up to half slower than one program
_LEAST_STEPWISE_CHUNK = 8  # where fewer fit in memory, the one program is planned more exactly
_DECLINED_SHARE = 1 / 16  # a guess at the part of a run that reaches a fallback


def local_devices() -> tuple[Any, ...]:
    """This process's devices, or the one chosen with `jax.default_device`."""
    chosen = jax.default_device.value
    if chosen is None or isinstance(chosen, str):
        return tuple(jax.local_devices(backend=chosen))
    return (chosen,)


def _is_one_cpu(devices: tuple[Any, ...]) -> bool:
    return len(devices) == 1 and devices[0].platform == "cpu"


class _Stage:
    """One job, compiled for one chunk shape, with its running tallies."""

    def __init__(self, job: Job, program: Fused | Stepwise, devices: tuple[Any, ...]) -> None:
        self.job, self.program, self.chunk, self.devices = job, program, program.chunk, devices
        # Each slice of the groups has tallies of its own, so slices run side by side and the order of
        # additions, and with it every bit of the result, does not depend on timing.
        self.slices: list[Tallies] = [self.program.empty] * math.ceil(GROUPS / self.chunk.groups)
        self.kept: list[tuple[np.ndarray, Any]] = []

    @functools.cached_property
    def _each(self) -> Callable[..., Iterable[Any]]:
        """Maps a function over the slices: side by side if there is memory for that. It waits for the compiler."""
        needed = self.program.memory_needed()
        if not _is_one_cpu(self.devices):
            return map
        # The plan only estimated this. Past a container's limit the process is killed, with no error to catch.
        chunks.check_replicate(needed // self.chunk.size, memory := chunks.memory_of(self.devices[0]))
        return side_by_side if needed * cpu_cores() <= memory else map

    @property
    def quantum(self) -> int:
        """The fewest consecutive replicates that leave no chunk partly empty."""
        return GROUPS * self.chunk.members * len(self.devices)

    def advance(self, numbers: np.ndarray, seed: int, shared: SharedDraws) -> np.ndarray:
        """Tally these replicates, all or none, and return those that the job declined."""
        tables = _arrange(numbers, len(self.devices), len(self.slices) * self.chunk.groups)
        work = zip(self.slices, np.split(tables, len(self.slices)), strict=True)
        results = list(self._each(lambda piece: self._advance_slice(piece[0], piece[1], seed, shared), work))
        self.slices = [tallies for tallies, _, _ in results]
        self.kept += [rows for _, _, kept in results for rows in kept]
        return np.sort(np.concatenate([numbers[:0], *(part for _, declined, _ in results for part in declined)]))

    def _advance_slice(self, tallies: Tallies, table: np.ndarray, seed: int, shared: SharedDraws) -> tuple[Any, ...]:
        members, most = self.chunk.members, self.program.most_chunks
        table = table[:, : (table != NO_REPLICATE).sum(axis=1).max()]
        all_declined, all_kept = [], []
        for start in range(0, table.shape[1], most * members):
            part = table[:, start : start + most * members]
            numbers = np.full((len(part), most, members), NO_REPLICATE, np.uint32)
            numbers.reshape(len(part), -1)[:, : part.shape[1]] = part
            n_chunks = math.ceil(part.shape[1] / members)
            with full_precision():
                tallies, declined, kept = self.program(seed, tallies, numbers, n_chunks, shared)
            all_declined.append(numbers[declined])
            if kept is not None:
                done = (numbers != NO_REPLICATE) & ~declined
                all_kept.append((numbers[done], take(kept, done)))
        return tallies, all_declined, all_kept

    def tallies(self) -> Tallies:
        lanes = jax.tree.map(lambda *parts: np.concatenate(parts), *jax.device_get(self.slices))
        step = len(self.devices)
        return self.job.finish(merge(take(lanes, slice(device, GROUPS * step, step)) for device in range(step)))


def _arrange(numbers: np.ndarray, n_devices: int, n_groups: int) -> np.ndarray:
    """A padded table with `n_devices` rows for each group, among which its replicates are dealt in order."""
    group = (numbers % GROUPS).astype(np.uint8)
    sizes = np.bincount(group, minlength=n_groups)
    width = math.ceil(sizes.max() / n_devices)
    table = np.full((n_groups, width * n_devices), NO_REPLICATE, np.uint32)
    table[np.arange(width * n_devices) < sizes[:, None]] = numbers[np.argsort(group, kind="stable")]
    return table.reshape(n_groups, width, n_devices).transpose(0, 2, 1).reshape(n_groups * n_devices, width)


def start_chains(chains: Sequence[Jobs], replicates: int, chunk_size: int | None) -> list["Chain"]:
    """Compile the first job of each. They are one study, so a program that they share runs for them all."""
    uses = count_uses(jobs[0] for jobs in chains) + Counter(signature(jobs[0]) for jobs in chains)
    started = [Chain(jobs, replicates, chunk_size, uses) for jobs in chains]
    wait(compiling.unfinished.copy())
    return started


class Chain:
    """Jobs that give the same answers, fastest first. Each is compiled only when a replicate reaches it."""

    def __init__(self, jobs: Jobs, replicates: int, chunk_size: int | None, uses: Counter[Hashable]) -> None:
        self._jobs, self._limit, self._devices, self._uses = jobs, chunk_size, local_devices(), uses
        self._replicates, self.fitted_by = replicates, Counter[str]()
        self._stages: list[_Stage | HostStage] = []
        self._current = [self._add_stage(0, replicates, chunk_size)]

    @property
    def first_job(self) -> Job:
        return self._jobs[0]

    @property
    def quantum(self) -> int:
        return self._current[0].quantum

    def advance(self, numbers: np.ndarray, seed: int, shared: SharedDraws | None = None) -> None:
        position, shared = 0, shared or SharedDraws()
        while len(numbers):
            if position == len(self._current):
                # On a CPU, one replicate per group wastes least on the few that are declined.
                at_once = GROUPS if self._devices[0].platform == "cpu" else max(GROUPS, self._replicates // 64)
                self._current.append(self._add_stage(position, min(at_once, self._replicates), self._limit))
            try:
                declined = self._current[position].advance(numbers, seed, shared)
                self.fitted_by += Counter(self._jobs[position].fitted_by(len(numbers) - len(declined)))
                numbers, position = declined, position + 1
            except (jax.errors.JaxRuntimeError, MemoryError) as error:
                size = stage.chunk.size if isinstance(stage := self._current[position], _Stage) else 1
                if not ran_out(error) or size == 1:
                    raise
                self._current[position] = self._add_stage(position, self._replicates, size // 2)

    def _add_stage(self, position: int, at_once: int, limit: int | None) -> _Stage | HostStage:
        """`at_once` is the most replicates that the stage is expected to be given in one call."""
        job, devices = self._jobs[position], self._devices
        if runs_on_host(job):
            stage = HostStage(job)
        elif stepwise := self._stepwise(job, self._replicates * (_DECLINED_SHARE if position else 1), at_once, limit):
            stage = _Stage(job, stepwise, devices)
        else:
            chunk = chunks.plan(chunks.measure(signature(job)), math.ceil(at_once / len(devices)), devices[0], limit)
            stage = _Stage(job, Fused(job, chunk, devices), devices)
        self._stages.append(stage)
        return stage

    def _stepwise(self, job: Job, replicates: float, at_once: int, limit: int | None) -> Stepwise | None:
        """Unless the job has so much to do that one optimised program would repay its compiling."""
        if not _is_one_cpu(self._devices) or replicates > _LONGEST_STEPWISE:
            return None
        (device,) = self._devices
        first = getattr(self._stages[0], "program", None) if self._stages else None
        chunk = chunks.for_short_run(at_once, device, limit)
        program = Stepwise(job, chunk, device, first if isinstance(first, Stepwise) and job is not first.job else None)
        work = program.work * max(replicates / program.chunk.size, 1) * max(self._uses[signature(job)], 1)
        if Effort.for_work(work, program.operations) is Effort.FULL:
            return None
        if (most := chunks.with_room(chunk, program.largest, device)) < chunk.size:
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
