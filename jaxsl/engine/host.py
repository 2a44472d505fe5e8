"""Runs jobs that call code which JAX cannot trace, such as a scikit-learn estimator."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxsl.core.compiled import call_compiled
from jaxsl.core.precision import full_precision
from jaxsl.core.trees import OnHost
from jaxsl.engine.job import NO_REPLICATE, Job, replicate_key
from jaxsl.engine.tallies import GROUPS, Tallies, merge, take


class HostStage:
    """Calls a job without compiling it, on one replicate of each group at a time. It keeps no outputs."""

    quantum = GROUPS

    def __init__(self, job: Job) -> None:
        self.job, self.kept = job, []
        # Tallying is compiled, so it gets the job without the parts that cannot be traced.
        self._tallier = jax.tree.map(lambda node: None if _on_host(node) else node, job, is_leaf=_on_host)
        self._tallies: list[Tallies] = []

    def advance(self, numbers: np.ndarray, seed: int) -> np.ndarray:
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
            keys = jax.vmap(replicate_key, (None, 0))(np.int64(seed), numbers)
            outputs, done = jax.device_get(self.job(keys, jax.numpy.asarray(numbers)))
            new = call_compiled(_tally, self._tallier, take(outputs, place), wanted & done[place], numbers[place])
            self._tallies = [merge([*self._tallies, jax.device_get(new)])]
        return numbers[~done]

    def tallies(self) -> Tallies:
        if not self._tallies:  # only a call reveals their shapes
            self._add(np.array([NO_REPLICATE], np.uint32), np.array([], dtype=int), 0)
        return self.job.finish(self._tallies[0])


def _on_host(node: Any) -> bool:
    return isinstance(node, OnHost)


def _tally(job: Job, outputs: Any, used: Array, numbers: Array) -> Tallies:
    return jax.vmap(job.tally)(outputs, used, numbers)
