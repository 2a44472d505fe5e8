"""Runs chains of jobs on any set of replicate numbers, on every device and core, and holds their tallies."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxsl.core.cores import cpu_cores, side_by_side
from jaxsl.core.lazy import LazyList
from jaxsl.core.memory import ran_out
from jaxsl.core.precision import full_precision
from jaxsl.core.trees import runs_on_host, signature, split
from jaxsl.engine import chunks, program
from jaxsl.engine.host import HostStage
from jaxsl.engine.job import NO_REPLICATE, Job
from jaxsl.engine.tallies import GROUPS, Tallies, merge, take

Jobs = Sequence[Job] | LazyList[Any]


def local_devices() -> tuple[Any, ...]:
    """This process's devices, or the one chosen with `jax.default_device`."""
    chosen = jax.default_device.value
    if chosen is None or isinstance(chosen, str):
        return tuple(jax.local_devices(backend=chosen))
    return (chosen,)


class _Stage:
    """One job, compiled for one chunk shape, with its running tallies."""

    def __init__(self, job: Job, replicates: int, limit: int | None, devices: tuple[Any, ...]) -> None:
        key = signature(job)
        self.chunk = chunks.plan(chunks.measure(key), math.ceil(replicates / len(devices)), devices[0], limit)
        self.program, self.devices = program.build(key, self.chunk, devices), devices
        self.job, self._each = job, map
        if devices[0].platform == "cpu" and len(devices) == 1:
            # The plan only estimated this. Past a container's limit the process is killed, with no error to catch.
            needed, memory = self.program.run.memory_analysis().temp_size_in_bytes, chunks.memory_of(devices[0])
            chunks.check_replicate(needed // self.chunk.size, memory)
            self._each = side_by_side if needed * cpu_cores() <= memory else map
        # An array that the program never reads has no sharding, and is not worth copying to the devices.
        pairs = zip(split(job)[0], self.program.run.input_shardings[0][0], strict=True)
        self.arrays = [array if sharding is None else jax.device_put(array, sharding) for array, sharding in pairs]
        # Each slice of the groups has tallies of its own, so slices run side by side and the order of
        # additions, and with it every bit of the result, does not depend on timing.
        self.slices: list[Tallies] = [self.program.empty] * math.ceil(GROUPS / self.chunk.groups)
        self.kept: list[tuple[np.ndarray, Any]] = []

    @property
    def quantum(self) -> int:
        """The fewest consecutive replicates that leave no chunk partly empty."""
        return GROUPS * self.chunk.members * len(self.devices)

    def advance(self, numbers: np.ndarray, seed: int) -> np.ndarray:
        """Tally these replicates, all or none, and return those that the job declined."""
        tables = _arrange(numbers, len(self.devices), len(self.slices) * self.chunk.groups)
        work = zip(self.slices, np.split(tables, len(self.slices)), strict=True)
        results = list(self._each(lambda piece: self._advance_slice(piece[0], piece[1], seed), work))
        self.slices = [tallies for tallies, _, _ in results]
        self.kept += [rows for _, _, kept in results for rows in kept]
        return np.sort(np.concatenate([numbers[:0], *(part for _, declined, _ in results for part in declined)]))

    def _advance_slice(self, tallies: Tallies, table: np.ndarray, seed: int) -> tuple[Tallies, list[Any], list[Any]]:
        members, most = self.chunk.members, self.program.most_chunks
        table = table[:, : (table != NO_REPLICATE).sum(axis=1).max()]
        all_declined, all_kept = [], []
        for start in range(0, table.shape[1], most * members):
            part = table[:, start : start + most * members]
            numbers = np.full((len(part), most, members), NO_REPLICATE, np.uint32)
            numbers.reshape(len(part), -1)[:, : part.shape[1]] = part
            n_chunks = np.int32(math.ceil(part.shape[1] / members))
            with full_precision():
                tallies, *rows = self.program.run(self.arrays, np.int64(seed), tallies, numbers, n_chunks)
                # Waiting raises an error if memory ran out. Fetching at once would abort the process.
                declined, kept = jax.device_get(jax.block_until_ready(rows))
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


class Chain:
    """Jobs that give the same answers, fastest first. Each is compiled only when a replicate reaches it."""

    def __init__(self, jobs: Jobs, replicates: int, chunk_size: int | None) -> None:
        self._jobs, self._limit, self._devices = jobs, chunk_size, local_devices()
        self._stages: list[_Stage | HostStage] = []
        self._current = [self._add_stage(0, replicates, chunk_size)]
        self._replicates, self.fitted_by = replicates, Counter[str]()

    @property
    def quantum(self) -> int:
        return self._current[0].quantum

    def advance(self, numbers: np.ndarray, seed: int) -> None:
        position = 0
        while len(numbers):
            if position == len(self._current):
                # On a CPU, one replicate per group wastes least on the few that are declined.
                expected = GROUPS if self._devices[0].platform == "cpu" else max(GROUPS, self._replicates // 64)
                self._current.append(self._add_stage(position, min(expected, self._replicates), self._limit))
            try:
                declined = self._current[position].advance(numbers, seed)
                self.fitted_by += Counter(self._jobs[position].fitted_by(len(numbers) - len(declined)))
                numbers, position = declined, position + 1
            except (jax.errors.JaxRuntimeError, MemoryError) as error:
                size = stage.chunk.size if isinstance(stage := self._current[position], _Stage) else 1
                if not ran_out(error) or size == 1:
                    raise
                self._current[position] = self._add_stage(position, self._replicates, size // 2)

    def _add_stage(self, position: int, replicates: int, limit: int | None) -> _Stage | HostStage:
        job = self._jobs[position]
        self._stages.append(HostStage(job) if runs_on_host(job) else _Stage(job, replicates, limit, self._devices))
        return self._stages[-1]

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
