"""Leave-one-out for nearest neighbours, at a cost that grows with the rows and not with their square.

Leaving a row out changes the prediction only at the few points that have it in their ranking. So a fold's training
error is that of the fit to all rows, with the losses at those points replaced.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsl.base.fitter import Fits, Fitter, Survey
from jaxsl.base.status import Status
from jaxsl.base.training_sets import UNUSED
from jaxsl.data.arrays import TrainingSet
from jaxsl.learners.neighbors.model import NearestNeighbors
from jaxsl.learners.neighbors.ranking import Ranking, means_of_nearest, weights_and_targets
from jaxsl.runtime.compiled import call_compiled

_MOST_CANCELLATION = 1e4


class LeftOut(Fitter):
    name = "neighbours_left_out"

    by_row: Fits
    """Of the fold that leaves out each row."""

    def __call__(self, sets: Any) -> Fits:
        rows = sets.held_out()[0][:, 0]
        return jax.tree.map(lambda table: jnp.asarray(table)[rows], self.by_row)


def is_leave_one_out(survey: Survey) -> bool:
    """Whether each fold holds out one row and trains on all the others, under a loss that is a mean over rows."""
    if (splits := survey.splits) is None or splits.held.shape[1] > 1 or getattr(survey.loss, "mean", None):
        return False
    return bool(((splits.owners != UNUSED) == (survey.weights > 0)[None]).all())


def left_out_fitter(model: NearestNeighbors, k: np.ndarray, ranking: Ranking, survey: Survey) -> LeftOut:
    data = TrainingSet(survey.x, survey.y, survey.weights)
    return LeftOut(jax.device_get(call_compiled(_without_each_row, model, k, ranking, data, survey.loss)))


def _without_each_row(model: NearestNeighbors, k: Array, ranking: Ranking, data: TrainingSet, loss: Any) -> Fits:
    n, present = len(data.y), data.weights > 0
    targets = model.targets(data.y, data.weights)
    weights, ranked_targets = weights_and_targets(ranking, data.weights, targets)

    def fit_without(rows: Array) -> tuple[Array, Array, Array]:
        """At each point, without that point's entry of `rows`: the outputs, the weighted losses, and any shortfall."""
        kept = jnp.where(ranking.rows == rows[None], 0, weights)
        means, has_enough = means_of_nearest(ranking, kept, ranked_targets, k)
        outputs = model.output(means)
        losses = jax.vmap(loss, (0, None))(outputs, data.y).T
        return outputs, jnp.where(present[:, None], data.weights[:, None] * losses, 0), present & ~has_enough

    own = jnp.arange(n, dtype=jnp.int32)
    outputs, losses, is_short = jax.lax.map(fit_without, jnp.stack([jnp.full_like(own, UNUSED), own]))
    with_all = losses[0]

    def replace_losses(sums: tuple[Array, ...], place: tuple[Array, Array]) -> tuple[tuple[Array, ...], None]:
        rows, counts = place[0], (place[1] > 0) & (place[0] != own)
        _, changed, falls_short = fit_without(rows)
        parts = jnp.where(counts[:, None], with_all, 0), jnp.where(counts[:, None], changed, 0), counts & falls_short
        return tuple(
            total.at[rows].add(part.astype(total.dtype)) for total, part in zip(sums, parts, strict=True)
        ), None

    start = with_all, jnp.zeros_like(with_all), is_short[1].astype(jnp.int32)
    taken, added, shortfalls = jax.lax.scan(replace_losses, start, (ranking.rows, weights))[0]
    total, total_weight = with_all.sum(axis=0, keepdims=True), data.weights.sum()
    errors, weight_left = total - taken + added, total_weight - data.weights

    # Where one row makes nearly all of the error or of the weight, subtraction has lost what remains.
    is_exact = (jnp.abs(with_all).sum(axis=0)[None] <= _MOST_CANCELLATION * jnp.abs(errors)).all(axis=1)
    is_exact &= jnp.isfinite(errors).all(axis=1) & (total_weight <= _MOST_CANCELLATION * weight_left)
    accepted = is_exact & (shortfalls == 0) & ~is_short[0].any()
    lacks_class = model.is_classifier and (targets.sum(axis=0)[None] == targets).any(axis=1)
    status = jnp.broadcast_to(jnp.reshape(Status.MISSING_CLASS.where(lacks_class), (-1, 1)), errors.shape)
    return Fits(outputs[1].swapaxes(0, 1)[:, :, None], errors / weight_left[:, None], status, accepted)
