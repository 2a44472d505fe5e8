"""Ridge with more coefficients than rows, solved among the rows: an n x n problem for all penalties."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsl.core.compiled import call_compiled
from jaxsl.fitters.base import Fits, Fitter, Survey
from jaxsl.fitters.training_sets import TrainingSets
from jaxsl.models.linear.base import ROUNDING, LinearModel
from jaxsl.models.linear.bases import Basis, as_basis
from jaxsl.solvers.ridge_batches import solve_dual
from jaxsl.solvers.status import Status


class _Dual(Fitter):
    name = "ridge_dual"

    basis: Basis
    centre: Float[Any, " p"]
    test_columns: Float[Any, "points p+1"]
    l2: Float[Any, " cells"]
    limit: float
    intercept: bool
    standardize: bool

    @property
    def readout(self) -> Array:
        return self.test_columns

    def __call__(self, sets: TrainingSets) -> Fits:
        x, y, weights = sets.arrays()
        columns = jax.vmap(self.basis)(x) - self.centre[None, None]
        shares, root = weights / weights.sum(axis=1, keepdims=True), jnp.sqrt(weights)
        means, level = shares[:, None] @ columns * self.intercept, (shares * y).sum(axis=1)[:, None] * self.intercept
        rows, scale = (columns - means) * root[..., None], jnp.ones_like(means)
        if self.standardize:
            scale = jax.lax.rsqrt((rows**2).sum(axis=1, keepdims=True) / weights.sum(axis=1)[:, None, None])
        rows, targets, direction = (
            part.astype(self.l2.dtype) for part in (rows * scale, (y - level) * root, jnp.sqrt(shares) * self.intercept)
        )
        theta, rss, condition = solve_dual(rows, targets, direction, self.l2)
        slope = theta * scale
        theta = jnp.concatenate([level[..., None] - slope @ means.mT, slope], axis=-1)
        status = jnp.broadcast_to(Status.RANK_DEFICIENT.where(self.l2 == 0)[None], rss.shape)
        done = condition <= self.limit
        if self.standardize:  # a column that centring has cancelled to rounding must not be scaled into a real one
            rounding = ROUNDING * jnp.finfo(means.dtype).eps * jnp.abs(self.centre[None, None] + means)
            done &= ((jnp.abs(means * scale) <= self.limit) & (rounding * scale < 1)).all(axis=(1, 2))
        return Fits(theta, rss / weights.sum(axis=1, keepdims=True), status, done)


def dual_fitters(model: LinearModel, l2: np.ndarray, survey: Survey, limit: float) -> list[Fitter]:
    """For cells that differ only in `l2`, unless a typical training set would be declined."""
    if model.intercept and model.penalize_intercept:
        return []
    basis, n = as_basis(model.basis), survey.n_train
    columns, test = np.split(
        np.asarray(call_compiled(basis, np.vstack([survey.x[:n], survey.x_test]))), [min(n, len(survey.x))]
    )
    with np.errstate(all="ignore"):
        centre = np.mean(columns, axis=0) * model.intercept
        rows = (columns - centre) / (np.std(columns, axis=0) if model.standardize else 1)
    if not np.isfinite(rows).all():
        return []
    values = np.linalg.svd(rows, compute_uv=False)[: max(len(rows) - model.intercept, 1)] ** 2
    may_repeat_rows = survey.pooled and l2.min() == 0
    if may_repeat_rows or not values.sum() < limit / 10 * (values[-1] + l2.min()):
        return []
    test_columns = np.column_stack([np.ones(len(test)), test - centre])
    return [
        _Dual(basis, centre, test_columns, l2.astype(model.dtype or float), limit, model.intercept, model.standardize)
    ]
