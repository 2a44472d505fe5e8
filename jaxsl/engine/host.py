"""Runs jobs that call code which JAX cannot trace, such as a scikit-learn estimator."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxsl.engine.job import NO_REPLICATE, Job, chunk_keys, drawn_by
from jaxsl.engine.record import Share
from jaxsl.engine.tallies import GROUPS, Tallies, merge, take
from jaxsl.runtime.compiled import call_compiled
from jaxsl.runtime.precision import full_precision


class HostStage:
    """Compiles what comes before and after a job's work on the host.

    A chunk has a place for one replicate of each group. Those that are wanted come first, and the host sees only them.
    """

    quantum = GROUPS

    def __init__(self, job: Job) -> None:
        self.job, self.kept = job, []
        self._tallies: list[Tallies] = []

    def advance(self, replicates: Share | np.ndarray, seed: int, _shared: Any) -> np.ndarray:
        """Tally these replicates, and return those that the job declined."""
        numbers = replicates.numbers() if isinstance(replicates, Share) else replicates
        declined = [numbers[:0]]
        while len(numbers):
            groups, first = np.unique(numbers % GROUPS, return_index=True)
            declined.append(self._add(numbers[first], groups, seed))
            numbers = np.delete(numbers, first)
        return np.sort(np.concatenate(declined))

    def _add(self, numbers: np.ndarray, groups: np.ndarray, seed: int) -> np.ndarray:
        place, wanted = np.zeros((GROUPS, 1), dtype=int), np.zeros((GROUPS, 1), dtype=bool)
        place[groups, 0], wanted[groups] = np.arange(len(groups)), True
        chunk = np.resize(numbers, GROUPS)
        with full_precision(), np.errstate(all="ignore"):
            drawn = call_compiled(_draw, self.job.draws, np.int64(seed), chunk)
            job = self.job.after_host_work(drawn, numbers)
            new, done, kept = jax.device_get(call_compiled(_compute_and_tally, job, drawn, chunk, place, wanted))
            self._tallies = [merge([*self._tallies, new])]
        if kept is not None and len(groups):
            self.kept.append((numbers, take(kept, slice(len(numbers)))))
        return numbers[~done[: len(numbers)]]

    def tallies(self) -> Tallies:
        if not self._tallies:  # only a call reveals their shapes
            self._add(np.array([NO_REPLICATE], np.uint32), np.array([], dtype=int), 0)
        return self.job.finish(self._tallies[0])


def _draw(draws: tuple[Any, ...], seed: Array, numbers: Array) -> Any:
    return drawn_by(draws, chunk_keys(seed, numbers))


def _compute_and_tally(job: Job, drawn: Any, numbers: Array, place: Array, wanted: Array) -> tuple[Any, ...]:
    outputs, done = job(drawn, numbers)
    return jax.vmap(job.tally)(take(outputs, place), wanted & done[place], numbers[place]), done, job.keep(outputs)
