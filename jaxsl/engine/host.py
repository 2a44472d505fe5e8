"""Runs jobs that call code which JAX cannot trace, such as a scikit-learn estimator."""

import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxsl.core.compiled import call_compiled
from jaxsl.core.precision import full_precision
from jaxsl.engine.job import NO_REPLICATE, Job, chunk_keys, first_replicates
from jaxsl.engine.tallies import GROUPS, Tallies, merge, take


class HostStage:
    """Compiles only a job's draws and tallies, and takes one replicate of each group at a time. It keeps no outputs."""

    quantum = GROUPS

    def __init__(self, job: Job) -> None:
        self.job, self.kept = job, []
        self._tallies: list[Tallies] = []

    def advance(self, numbers: np.ndarray, seed: int, _shared: Any) -> np.ndarray:
        """Tally these replicates, and return those that the job declined."""
        declined = [numbers[:0]]
        while len(numbers):
            groups, first = np.unique(numbers % GROUPS, return_index=True)
            declined.append(self._add(numbers[first], groups, seed))
            numbers = np.delete(numbers, first)
        return np.sort(np.concatenate(declined))

    def _add(self, numbers: np.ndarray, groups: np.ndarray, seed: int) -> np.ndarray:
        place, wanted = np.zeros((GROUPS, 1), dtype=int), np.zeros((GROUPS, 1), dtype=bool)
        place[groups, 0], wanted[groups] = np.arange(len(groups)), True
        with full_precision(), np.errstate(all="ignore"):
            drawn = call_compiled(_draw, self.job.draws, np.int64(seed), np.resize(numbers, GROUPS))
            drawn = drawn if len(numbers) == GROUPS else call_compiled(first_replicates, drawn, len(numbers), GROUPS)
            outputs, done = jax.device_get(self.job(drawn, jax.device_put(numbers)))
            new = call_compiled(
                _tally, self.job.for_tallying(), take(outputs, place), wanted & done[place], numbers[place]
            )
            self._tallies = [merge([*self._tallies, jax.device_get(new)])]
        return numbers[~done]

    def tallies(self) -> Tallies:
        if not self._tallies:  # only a call reveals their shapes
            self._add(np.array([NO_REPLICATE], np.uint32), np.array([], dtype=int), 0)
        return self.job.finish(self._tallies[0])


def _draw(draws: tuple[Any, ...], seed: Array, numbers: Array) -> Any:
    return functools.reduce(lambda drawn, step: step(drawn), draws, chunk_keys(seed, numbers))


def _tally(job: Job, outputs: Any, used: Array, numbers: Array) -> Tallies:
    return jax.vmap(job.tally)(outputs, used, numbers)
