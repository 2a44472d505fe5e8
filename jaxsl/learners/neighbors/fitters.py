"""Nearest neighbours: one ranking of the rows at each point serves every `k`.

A row with `below` units of weight strictly nearer, and `tied` at its own distance, counts with the share
`clip((k - below) / tied, 0, 1)` of its weight.

- `neighbours_presorted` ranks the pool once for all resamples and folds.
- `neighbours_counted` ranks a small training set by counting, which a CPU does much faster than it sorts. It declines a
  set with ties, or with weights other than 0 and 1.
- `neighbours_sorted` sorts the nearest few rows of any training set.

The first and the last keep only so many rows at each point, and decline a set whose weight on those falls short of `k`.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxsl.base.fitter import Fits, Fitter, Survey, fast_path
from jaxsl.base.one_fit import Cells, OneFit, fields_for
from jaxsl.base.training_sets import TrainingSets
from jaxsl.data.arrays import TrainingSet, weighted_mean
from jaxsl.learners.neighbors.model import SLACK, NearestNeighbors, tied_distances
from jaxsl.runtime.compiled import call_compiled
from jaxsl.runtime.devices import cpu_barrier, in_turn_on_cpu
from jaxsl.runtime.pytrees import replace
from jaxsl.solvers.distances import in_blocks, squared_distances

_MOST_COUNTED = 400  # rows. Counting takes their square at each point
_COUNTED_AT_ONCE = 100
_MOST_PRESORTED = 2**24  # entries of the ranking
_LEVELS = 2**30
_COLUMNS_FOR_A_PRODUCT = 8


class _Ranking(NamedTuple):
    """The nearest few rows of each point, in order."""

    rows: Int[Any, "points few"]
    first_tied: Int[Any, "points few"]
    last_tied: Int[Any, "points few"]
    """The places at which each row's run of equal distances starts and ends."""
    complete: Bool[Any, "points few"]
    """Whether every row that is as near is among these."""


def _rank(points: Array, rows: Array, weights: Array, few: int) -> _Ranking:
    def of_block(points: Array) -> _Ranking:
        distances = tied_distances(points, rows, weights)
        coarse, nearest = jax.lax.top_k(-distances.astype(jnp.float32), few)  # only float32 has a fast `top_k`
        # Slicing off the last, in place of `min`, would make XLA sort every row.
        complete = (coarse > coarse.min(axis=1, keepdims=True)) | (few == len(rows))
        exact, nearest, complete = jax.lax.sort((jnp.take_along_axis(distances, nearest, axis=1), nearest, complete))
        places, rises = jnp.arange(few, dtype=jnp.int32)[None], exact[:, 1:] > exact[:, :-1]
        first = jax.lax.cummax(jnp.where(jnp.pad(rises, ((0, 0), (1, 0))), places, 0), axis=1)
        last = jax.lax.cummin(jnp.where(jnp.pad(rises, ((0, 0), (0, 1))), places, few - 1), axis=1, reverse=True)
        return _Ranking(nearest, first, last, complete & (exact < jnp.inf))

    return in_blocks(of_block, points, len(rows))


class Sorted(OneFit):
    name = "neighbours_sorted"

    model: NearestNeighbors
    k: Float[Any, " cells"]
    few: int

    def ranking(self, data: TrainingSet, points: Array) -> _Ranking:
        return _rank(points, data.x, data.weights, min(self.few, len(data.y)))

    def fit_cells(self, key: PRNGKeyArray, data: TrainingSet, points: Array) -> Cells:
        targets, ranking = self.model.targets(data.y, data.weights), self.ranking(data, points)
        weights = data.weights[ranking.rows]
        reached = jnp.pad(jnp.cumsum(weights, axis=1), ((0, 0), (1, 0)))
        below, through = (
            jnp.take_along_axis(reached, at, axis=1) for at in (ranking.first_tied, ranking.last_tied + 1)
        )
        per_tied = jnp.where(through > below, 1 / (through - below), 0)
        weighted = weights[..., None] * targets[ranking.rows]

        def means(k: Array) -> Array:
            return (jnp.clip((k - below) * per_tied, 0, 1)[..., None] * weighted).sum(axis=1) / k

        accepted = (jnp.where(ranking.complete, weights, 0).sum(axis=1) >= self.k.max() * (1 - SLACK)).all()
        return Cells(self.model.output(jax.lax.map(means, self.k)), self.model.status_of(targets), accepted)


class Presorted(Sorted):
    name = "neighbours_presorted"

    ranked_pool: _Ranking

    def ranking(self, data: TrainingSet, points: Array) -> _Ranking:
        return self.ranked_pool


class Counted(OneFit):
    name = "neighbours_counted"

    model: NearestNeighbors
    k: Float[Any, " cells"]

    def __call__(self, sets: TrainingSets) -> Fits:
        return in_turn_on_cpu(lambda key, data: self.fit_one(key, data, self.x_test), sets.keys, sets.arrays())

    def _squared_distances(self, points: Array, data: TrainingSet) -> Float[Array, "points n"]:
        if points.shape[1] < _COLUMNS_FOR_A_PRODUCT:
            return squared_distances(points, data.x)
        # About the rows' mean, a product is exact to rounding of the farthest distance, which is finer than a level.
        centre = weighted_mean(data.x, data.weights)[None]
        points, rows = points - centre, data.x - centre
        return jnp.maximum((points**2).sum(axis=1)[:, None] + (rows**2).sum(axis=1)[None] - 2 * points @ rows.T, 0)

    def fit_cells(self, key: PRNGKeyArray, data: TrainingSet, points: Array) -> Cells:
        n, targets, present = len(data.y), self.model.targets(data.y, data.weights), data.weights > 0
        squares = cpu_barrier(self._squared_distances(points, data))
        farthest = jnp.where(present[None], squares, 0).max(axis=1, keepdims=True)
        # Integers of 32 bits are compared twice as fast. Distances that they cannot tell apart count as a tie.
        levels = jnp.where(
            present[None],
            jnp.sqrt(squares * (_LEVELS**2.0 / farthest)).astype(jnp.int32),
            _LEVELS + 1 + np.arange(n, dtype=np.int32)[None],
        )
        ranks = _count_lower(levels)
        has_no_ties = (ranks.sum(axis=1) == n * (n - 1) // 2).all() & ((farthest > 0) & (farthest < jnp.inf)).all()
        # Close to a point, the root magnifies a product's rounding. One row may be there, as nothing can overtake it.
        is_blurred = points.shape[1] >= _COLUMNS_FOR_A_PRODUCT and ((ranks == 1) & (levels < _LEVELS >> 16)).any()
        accepted = (
            has_no_ties & ~jnp.asarray(is_blurred) & (data.weights == present).all() & (present.sum() >= self.k.max())
        )

        places = (ranks + n * jnp.arange(len(points), dtype=jnp.int32)[:, None]).reshape(-1)
        y = jnp.broadcast_to(jnp.where(present, data.y, 0), ranks.shape).reshape(-1)
        ranked = jnp.zeros_like(y).at[places].set(y, mode="promise_in_bounds", wrap_negative_indices=False)
        ranked = self.model.targets(ranked, jnp.ones(len(y), targets.dtype)).reshape(len(points), n, -1)
        means = jnp.einsum("pnk,cn->cpk", ranked, (np.arange(n)[None] < self.k[:, None]) / self.k[:, None])
        return Cells(self.model.output(means), self.model.status_of(targets), accepted)


def _count_lower(levels: Int[Array, "points n"]) -> Int[Array, "points n"]:
    """For each entry, how many of its row are lower. The sums are written out, so that they are vectorised."""
    turns, levels = math.ceil(levels.shape[1] / _COUNTED_AT_ONCE), cpu_barrier(levels)
    padded = jnp.pad(levels.T, ((0, -levels.shape[1] % turns), (0, 0)), constant_values=2**31 - 1)

    def count(others: Array) -> Array:
        return functools.reduce(jnp.add, ((other[:, None] < levels).astype(jnp.int32) for other in others))

    # A loop that added to its counts in place would not be vectorised.
    blocks = cpu_barrier(padded).reshape(turns, -1, len(levels))
    return cpu_barrier(count(blocks[0]) if turns == 1 else functools.reduce(jnp.add, jax.lax.map(count, blocks)))


@fast_path(NearestNeighbors, sweeps=("k",), extras=("noise",))
def neighbours_fitters(models: Sequence[NearestNeighbors], survey: Survey) -> Iterator[Fitter]:
    k, (n_pool, n) = np.array([model.k for model in models], float), (len(survey.x), survey.n_rows)
    fields: dict[str, Any] = dict(model=replace(models[0], k=1), k=k)
    rows = k.max() / survey.weights.mean()
    if survey.pooled:
        few = min(_with_room(rows * n_pool / survey.n_train), n_pool)
        points = survey.x if survey.x_test is survey.x else np.vstack([survey.x, survey.x_test])
        if len(points) * few <= _MOST_PRESORTED and n_pool <= 16 * n:
            ranking = jax.device_get(call_compiled(_rank, points, survey.x, survey.weights, few))
            yield Presorted(**fields_for(survey, pooled=True), **fields, few=few, ranked_pool=ranking)
            return
    elif n <= _MOST_COUNTED and (survey.weights == 1).all() and _looks_continuous(survey.x):
        yield Counted(**fields_for(survey), **fields)
    yield Sorted(**fields_for(survey), **fields, few=_with_room(rows))


def _with_room(rows: float) -> int:
    """Enough rows for ties, and for a resample that lacks many of the nearest."""
    return int(rows + 6 * (2 * rows) ** 0.5 + 16)


def _looks_continuous(x: np.ndarray) -> bool:
    return any(len(np.unique(column)) > 0.9 * len(column) for column in x.T)
