"""Ridge with more coefficients than rows, in its dual form: `theta = X' (X X' + l2 I)^-1 y`, for centred X and y.

One decomposition of the n x n matrix serves every penalty, and `l2 = 0` gives the least-norm fit.

It applies to cells that differ only in `l2`, with no penalised intercept, if the rows of a typical training set are
linearly independent. It declines a training set where `X X' + l2 I` is ill-conditioned.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsl.base.basis import Basis, as_basis
from jaxsl.base.fitter import Fits, Fitter, Survey
from jaxsl.base.status import Status
from jaxsl.base.training_sets import TrainingSets
from jaxsl.data.arrays import ROUNDING
from jaxsl.learners.linear.fitters.shared_frame import true_width
from jaxsl.learners.linear.model import LinearModel
from jaxsl.runtime.compiled import call_compiled
from jaxsl.runtime.precision import condition_limit
from jaxsl.solvers.ridge_batches import solve_dual


class RidgeDual(Fitter):
    name = "ridge_dual"

    basis: Basis
    centre: Float[Any, " p"]
    test_columns: Float[Any, "points p+1"]
    l2: Float[Any, " cells"]
    max_condition: float
    intercept: bool
    standardize: bool
    most_rows: int
    """Any later rows are padding."""
    pool: tuple[Any, Any] | None
    """`x` and `y`, if the training sets are taken as weights on these rows. No row is then repeated."""

    @property
    def readout(self) -> Array:
        return self.test_columns

    def __call__(self, sets: TrainingSets) -> Fits:
        if self.pool is None:
            x, y, weights = (array[:, : self.most_rows] for array in sets.arrays())
        else:
            x, y, weights = self.pool[0][None], self.pool[1][None], sets.pool_weights()
        columns = jax.vmap(self.basis)(x) - self.centre[None, None]
        shares, root_weights = weights / weights.sum(axis=1, keepdims=True), jnp.sqrt(weights)
        means = shares[:, None] @ columns * self.intercept
        y_mean = (shares * y).sum(axis=1)[:, None] * self.intercept
        rows, scale = (columns - means) * root_weights[..., None], jnp.ones_like(means)
        if self.standardize:
            variance = (rows**2).sum(axis=1, keepdims=True) / weights.sum(axis=1)[:, None, None]
            padding = self.basis.padding_columns
            scale = jax.lax.rsqrt(variance if padding is None else variance + padding[None, None])
        problem = rows * scale, (y - y_mean) * root_weights, jnp.sqrt(shares) * self.intercept
        rows, targets, removed_by_centring = (part.astype(self.l2.dtype) for part in problem)
        theta, rss, condition = solve_dual(rows, targets, removed_by_centring, weights == 0, self.l2)
        slope = theta * scale
        theta = jnp.concatenate([y_mean[..., None] - slope @ means.mT, slope], axis=-1)
        status = jnp.broadcast_to(Status.RANK_DEFICIENT.where(self.l2 == 0)[None], rss.shape)
        accepted = condition <= self.max_condition
        if self.standardize:  # a column that centring has cancelled to rounding must not be scaled into a real one
            rounding = ROUNDING * jnp.finfo(means.dtype).eps * jnp.abs(self.centre[None, None] + means)
            accepted &= ((jnp.abs(means * scale) <= self.max_condition) & (rounding * scale < 1)).all(axis=(1, 2))
        return Fits(theta, rss / weights.sum(axis=1, keepdims=True), status, accepted)


def dual_fitter(models: Sequence[LinearModel], survey: Survey) -> Fitter | None:
    model, n, l2 = models[0], survey.n_train, np.array([one.l2 for one in models], float)
    widths = {true_width(one, survey) for one in models}
    pooled = survey.pooled and len(survey.x) <= survey.n_rows
    interpolates_repeated_rows = survey.pooled and not pooled and l2.min() == 0
    if len(widths) > 1 or max(widths) <= n or interpolates_repeated_rows:
        return None
    if model.intercept and model.penalize_intercept:
        return None
    basis, sample = as_basis(model.basis), survey.x[: survey.n_rows]
    columns, test = np.split(np.asarray(call_compiled(basis, np.vstack([sample, survey.x_test]))), [len(sample)])
    columns = columns[:n]
    with np.errstate(all="ignore"):
        centre = np.mean(columns, axis=0) * model.intercept
        rows = (columns - centre) / (np.std(columns, axis=0) if model.standardize else 1)
    rows = rows if basis.padding_columns is None else rows[:, ~basis.padding_columns]
    if not np.abs(rows).max(initial=0) < 1e70:  # their products must not overflow
        return None
    eigenvalues = np.linalg.eigvalsh(rows @ rows.T)[::-1][: max(len(rows) - model.intercept, 1)]
    max_condition = condition_limit(survey.dtype)
    limit = max_condition**2 if len(l2) == 1 else max_condition  # as `solve_dual` measures it
    if not np.linalg.norm(eigenvalues) < limit / 10 * (eigenvalues[-1] + l2.min()):
        return None
    return RidgeDual(
        basis=basis,
        centre=centre,
        test_columns=np.column_stack([np.ones(len(test)), test - centre]),
        l2=l2.astype(survey.dtype),
        max_condition=max_condition,
        intercept=model.intercept,
        standardize=model.standardize,
        most_rows=min(survey.n_rows, model.n_coefficients(survey.x.shape[1])),
        pool=(survey.x, survey.y) if pooled else None,
    )
