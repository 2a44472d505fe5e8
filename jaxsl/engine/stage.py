"""One job, compiled for one chunk shape, with its running tallies."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jaxsl.engine import chunks
from jaxsl.engine.job import NO_REPLICATE, Job
from jaxsl.engine.numbers import Evenly, Listed, Numbers
from jaxsl.engine.program import Fused
from jaxsl.engine.record import Share
from jaxsl.engine.stepwise import SharedDraws, Stepwise
from jaxsl.engine.tallies import GROUPS, Tallies, take
from jaxsl.runtime import devices
from jaxsl.runtime.cores import cpu_cores, side_by_side
from jaxsl.runtime.precision import full_precision


class Stage:
    def __init__(self, job: Job, program: Fused | Stepwise) -> None:
        self.job, self.program, self.chunk = job, program, program.chunk
        self._groups_per_slice = self.chunk.groups * len(devices.local_devices())
        # Each slice of the groups has tallies of its own, so slices run side by side and the order of
        # additions, and with it every bit of the result, does not depend on timing.
        self._slices: list[Tallies] = [self.program.empty] * math.ceil(GROUPS / self._groups_per_slice)
        self.kept: list[tuple[np.ndarray, Any]] = []

    @functools.cached_property
    def _each(self) -> Callable[..., Iterable[Any]]:
        """Maps a function over the slices: side by side if there is memory for that. It waits for the compiler."""
        needed = self.program.memory_needed()
        if not devices.on_one_cpu():
            return map
        # The plan only estimated this. Past a container's limit the process is killed, with no error to catch.
        chunks.check_replicate(needed // self.chunk.size, memory := devices.device_memory())
        return side_by_side if needed * cpu_cores() <= memory else map

    @property
    def quantum(self) -> int:
        """The fewest consecutive replicates that leave no chunk partly empty."""
        return GROUPS * self.chunk.members

    def advance(self, replicates: Share | np.ndarray, seed: int, shared: SharedDraws) -> np.ndarray:
        """Tally these replicates, all or none, and return those that the job declined."""
        width, n_groups = self._groups_per_slice, len(self._slices) * self._groups_per_slice
        numbers = Evenly.of(replicates, n_groups) if isinstance(replicates, Share) else Listed.of(replicates, n_groups)
        work = [(tallies, take(numbers, np.s_[i * width : (i + 1) * width])) for i, tallies in enumerate(self._slices)]
        results = list(self._each(lambda piece: self._advance_slice(piece[0], piece[1], seed, shared), work))
        self._slices = [tallies for tallies, _, _ in results]
        self.kept += [rows for _, _, kept in results for rows in kept]
        return np.sort(np.concatenate([np.empty(0, np.uint32), *(part for _, parts, _ in results for part in parts)]))

    def _advance_slice(self, tallies: Tallies, numbers: Numbers, seed: int, shared: SharedDraws) -> tuple[Any, ...]:
        width, all_declined, all_kept = self.program.most_chunks * self.chunk.members, [], []
        for start in range(0, numbers.longest, width):
            part = numbers.window(start, width)
            with full_precision():
                tallies, declined, kept = self.program(seed, tallies, part, shared)
            if declined is not None:
                all_declined.append(part.at(*np.divmod(np.flatnonzero(declined), width)))
            if kept is not None:
                table = part.columns(0, width)
                done = (table != NO_REPLICATE) & (True if declined is None else ~declined)
                all_kept.append((table[done], take(kept, done)))
        return tallies, all_declined, all_kept

    def tallies(self) -> Tallies:
        joined = jax.tree.map(lambda *parts: np.concatenate(parts)[:GROUPS], *jax.device_get(self._slices))
        return self.job.finish(joined)
