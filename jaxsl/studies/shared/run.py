"""How every study is run: which replicates, where its checkpoint is, and when it stops."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsl.core.checks import check_real, check_seed, check_whole
from jaxsl.engine.checkpoint import Checkpoint, postponed_signals
from jaxsl.engine.job import NO_REPLICATE, Job, stream_probe
from jaxsl.engine.processes import from_every_process
from jaxsl.engine.progress import Progress
from jaxsl.engine.record import Record, Share, combine, warn_if_partly_checked
from jaxsl.engine.runner import Task
from jaxsl.engine.schedule import Schedule
from jaxsl.engine.tallies import Tallies
from jaxsl.files import storage
from jaxsl.studies.shared.recompute import stored_replicates_agree

_FIRST_TEST = 256


class Work(NamedTuple):
    jobs: Sequence[Sequence[Job]]
    """One task for each list of jobs."""
    collect: Callable[[list[Tallies]], Any]
    """Arranges the tasks' tallies as the record holds them."""
    blank: Record
    """The record before any replicate has run."""


class Plan:
    """The arguments that all studies share, checked."""

    def __init__(
        self,
        replicates: int,
        seed: int,
        chunk_size: int | None,
        progress: bool | None,
        checkpoint: storage.FilePath | None = None,
        rtol: float | None = None,
        max_seconds: float | None = None,
        shard: tuple[int, int] | None = None,
    ) -> None:
        self.replicates = check_whole("replicates", replicates, low=2, high=NO_REPLICATE)
        self.seed = check_seed(seed)
        self.chunk_size = None if chunk_size is None else check_whole("chunk_size", chunk_size, low=1)
        for name, value in ("rtol", rtol), ("max_seconds", max_seconds):
            if value is not None:
                check_real(name, value, low=0, strict=True)
        self.progress, self.rtol, self._deadline = progress, rtol, time.monotonic() + (max_seconds or math.inf)
        self._share = _share(shard, rtol)
        self._size = self._share._replace(stop=self.replicates).size
        self._path = self._own_path = checkpoint
        if checkpoint is not None:
            if not isinstance(checkpoint, str | os.PathLike):
                raise ValueError(f"checkpoint must be a path, got {checkpoint!r}.")
            if jax.process_count() > 1:
                path = Path(checkpoint)
                self._own_path = path.with_stem(f"{path.stem}.{jax.process_index()}-of-{jax.process_count()}")
            self._reserve_paths().close()  # to refuse a bad path before any work

    def _reserve_paths(self) -> ExitStack:
        paths = {self._own_path, self._path if jax.process_index() == 0 else None}
        with ExitStack() as locks:
            for path in filter(None, paths):
                locks.enter_context(storage.reserved(path, "checkpoint"))
            return locks.pop_all()

    def execute(self, work: Work, relative_stderr: Callable[[Record], float] | None = None) -> Record:
        """`relative_stderr` is what `rtol` bounds."""
        with self._reserve_paths():
            return self._execute(work, relative_stderr)

    def _execute(self, work: Work, relative_stderr: Callable[[Record], float] | None) -> Record:
        blank = replace(work.blank, seed=self.seed, requested=self.replicates, streams=stream_probe())
        own = None if self._own_path is None else Checkpoint(self._own_path, blank)
        whole = Checkpoint(self._path, blank) if self._path is not None and self._path != self._own_path else None
        earlier = None if own is None else self._resumable(own, work._replace(blank=blank))
        start = 0 if earlier is None else earlier.shares[0].stop
        goals = self._goals(reached=max(from_every_process(start)))
        tasks = self._tasks(work.jobs, self._size) if start < self.replicates else []

        def snapshot(stopped_by: str | None = None) -> Record:
            if earlier is not None and schedule.done.stop == start:
                return replace(earlier, stopped_by=stopped_by)
            new = replace(_filled(work._replace(blank=blank), tasks, schedule.done), stopped_by=stopped_by)
            return new if earlier is None else combine([earlier, new])

        def reason_to_stop(goal: int) -> str | None:
            while schedule.done.stop < goal:
                schedule.advance(goal, self._deadline - time.monotonic())
                bar.update(schedule.done._replace(start=0).size, schedule.rate)
                if signals or (time.monotonic() >= self._deadline and schedule.done.stop < self.replicates):
                    return "interruption" if signals else "max_seconds"
                if own is not None:
                    own.save(snapshot)
            return None

        bar = Progress(self._size, self.progress if jax.process_index() == 0 else False)
        with postponed_signals(own is not None) as signals, closing(bar):
            schedule, reason = Schedule(tasks, self._share._replace(start=start, stop=start), self.seed), None
            for goal in goals:
                reason = reason_to_stop(goal)
                if self.rtol is not None and relative_stderr is not None and not signals:
                    so_far = from_every_process(snapshot(reason))
                    reason = next((part.stopped_by for part in so_far if part.stopped_by), None)
                    reason = reason or ("rtol" if relative_stderr(combine(so_far)) <= self.rtol else None)
                if reason or signals:
                    break
            record = snapshot(reason)
            if own is not None and schedule.done.stop > start:
                own.save(lambda: record, now=True)

        record = combine(from_every_process(record))
        if whole and jax.process_index() == 0 and (whole.saved is None or whole.saved.replicates < record.replicates):
            whole.save(lambda: record, now=True)
        return record

    def trial(self, work: Work, replicates: int) -> Record:
        """The first few replicates, on this process alone. Several are compiled as the whole run will be."""
        tasks, share = self._tasks(work.jobs, self._size if replicates > 1 else 1), Share(0, 1, 0, replicates)
        for task in tasks:
            task.advance(share.numbers(), self.seed)
        return replace(_filled(work, tasks, share), seed=self.seed)

    def _tasks(self, jobs: Sequence[Sequence[Job]], replicates: int) -> list[Task]:
        return [Task(ways, max(replicates, 1), self.chunk_size) for ways in jobs]

    def _resumable(self, checkpoint: Checkpoint, work: Work) -> Record | None:
        if (saved := checkpoint.saved) is None:
            return None
        held = [f"{share.shard}/{share.shards}" for share in saved.shares]
        if held != [wanted := f"{self._share.shard}/{self._share.shards}"]:
            raise ValueError(
                f"The checkpoint {checkpoint.path} holds shard {', '.join(held)}, and this run is shard {wanted}. "
                "It was left as it is. Give each shard a path of its own."
            )
        if saved.shares[0].stop > self.replicates:
            raise ValueError(
                f"The checkpoint {checkpoint.path} has already passed replicates={self.replicates:,}. Ask for "
                f"{saved.shares[0].stop:,} or more, read it with jaxsl.load, or choose another path."
            )
        # Without fingerprints, only computing a replicate again can show that a function has changed.
        if saved.identity.functions is None and not stored_replicates_agree(saved, partial(self._compute, work)):
            suspects = " or ".join(function.name for function in work.blank.identity.functions or ())
            cause = f"{suspects} has changed" if suspects else "this version of jaxsl has corrected the model"
            raise checkpoint.refusal([f"a replicate that it holds now comes out otherwise, so {cause}"])
        warn_if_partly_checked([saved, work.blank], stacklevel=5)
        return replace(saved, requested=self.replicates, identity=work.blank.identity)

    def _compute(self, work: Work, numbers: np.ndarray) -> Record:
        """These replicates alone, in a record whose `shares` are left empty."""
        tasks = self._tasks(work.jobs, self._size)
        for task in tasks:
            task.advance(numbers, self.seed)
        return _filled(work, tasks, Share(0, 1, 0, 0))

    def _goals(self, reached: int) -> Iterator[int]:
        """`rtol` is tested at fixed counts, so where a run stops depends on neither chunks nor timing."""
        goal = _FIRST_TEST
        while self.rtol is not None and goal < self.replicates:
            if goal >= reached:
                yield goal
            goal *= 2
        yield self.replicates


def _filled(work: Work, tasks: list[Task], share: Share) -> Record:
    tallies, kept = work.collect([task.tallies() for task in tasks]), [task.kept() for task in tasks]
    return replace(work.blank, shares=(share,), tallies=tallies, kept=kept)


def _share(shard: Any, rtol: float | None) -> Share:
    if shard is None:
        return Share(jax.process_index(), jax.process_count(), 0, 0)
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise ValueError(f"shard must be a pair (i, n) with i from 0, got {shard!r}.")
    if rtol is not None or jax.process_count() > 1:
        raise ValueError("shard cannot be combined with rtol, nor with jax.distributed: both need the whole run.")
    shards = check_whole("The number of shards", shard[1], low=1)
    return Share(check_whole("The shard, counted from 0,", shard[0], high=shards - 1), shards, 0, 0)
