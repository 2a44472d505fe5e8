"""Coefficients and their standard errors, for `estimator_study`, from each training set's centred Gram matrix `G`.

The coefficients solve `(G + l2 I) b = X'Wy`. Without a penalty, their variances are `s^2 diag(G^-1)`, where `s^2` is
the residual sum of squares over the spare weight. It applies to least squares and ridge with a fixed basis and an
unpenalised intercept, and to best subsets. It declines a set whose condition number would cost too many digits.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsl.base.basis import Basis, as_basis
from jaxsl.base.fitter import Fits, Fitter, Survey
from jaxsl.base.training_sets import TrainingSets
from jaxsl.learners.linear.model import LinearModel
from jaxsl.runtime.compiled import call_compiled
from jaxsl.runtime.devices import cpu_barrier
from jaxsl.runtime.precision import condition_limit
from jaxsl.runtime.pytrees import signature
from jaxsl.solvers.whitening import whitener


class Sums(NamedTuple):
    """Of `[columns | y]`, for each set."""

    gram: Float[Array, "sets p+1 p+1"]
    sizes: Float[Array, "sets p+1"]
    """The sums of squares before centring, whose rounding the centred ones carry."""
    weight: Float[Array, " sets"]


def sums_of(rows: Float[Array, "sets n columns"], weights: Float[Array, "sets n"], centred: bool) -> Sums:
    """`rows` are already near 0 on average, so centring their products loses little."""
    rows = jnp.concatenate([jnp.ones((*weights.shape, 1)), rows], axis=-1) * jnp.sqrt(weights)[..., None]
    rows = cpu_barrier(jnp.where(weights[..., None] > 0, rows, 0))
    whole = rows.mT @ rows
    gram, sums, weight = whole[:, 1:, 1:], whole[:, :1, 1:], whole[:, 0, 0]
    sizes = jnp.diagonal(gram, axis1=1, axis2=2)
    return Sums(gram - centred * sums.mT * sums / weight[:, None, None], sizes, weight)


def solve_sums(sums: Sums, added: Array, used: Array, spare: Array) -> tuple[Array, Array, Array]:
    """Coefficients, standard errors and each set's condition number. The other arguments have the axes `(sets, cells)`.

    `added` goes on the diagonal, `used` marks each cell's columns, and `spare` is NaN where there is no standard error.
    """
    pairs, eye = used[..., :, None] & used[..., None, :], jnp.eye(used.shape[-1])[None, None]
    v = whitener(jnp.where(pairs, sums.gram[:, None, :-1, :-1] + eye * added[..., None], eye))
    along = (v * (sums.gram[:, None, :-1, -1] * used)[..., None]).sum(axis=-2)
    inverse, rss = (v**2).sum(axis=-1), sums.gram[:, None, -1, -1] - (along**2).sum(axis=-1)
    stderr = jnp.where(used, jnp.sqrt(inverse * (rss / jnp.where(spare > 0, spare, jnp.nan))[..., None]), jnp.nan)
    inflation = (inverse * sums.sizes[:, None, :-1] * used).sum(axis=-1)
    cancellation = jnp.where(spare > 0, sums.sizes[:, None, -1] / jnp.maximum(rss, 0), 0)
    return (v * along[..., None, :]).sum(axis=-1), stderr, jnp.maximum(inflation, cancellation).max(axis=1)


def as_fits(coef: Array, stderr: Array, condition: Array) -> Fits:
    status, extras = jnp.zeros(coef.shape[:2], jnp.int32), {"coef": coef, "coef_stderr": stderr}
    return Fits(None, jnp.full(status.shape, jnp.nan), status, condition <= condition_limit(float), extras)


class NormalEquations(Fitter):
    name = "normal_equations"

    basis: Basis
    centre: Float[Any, " p+1"]
    """Of `[columns | y]` in the survey, or 0 if there is no intercept."""
    l2: Float[Any, " cells"]
    intercept: bool
    standardize: bool

    def __call__(self, sets: TrainingSets) -> Fits:
        x, y, weights = sets.arrays()
        rows = jnp.concatenate([jax.vmap(self.basis)(x), y[..., None]], axis=-1) - self.centre[None, None]
        sums, p = sums_of(rows, weights, self.intercept), rows.shape[-1] - 1
        variances = jnp.diagonal(sums.gram, axis1=1, axis2=2)[:, None, :-1] / sums.weight[:, None, None]
        added = self.l2[None, :, None] * (variances if self.standardize else jnp.ones_like(variances))
        spare = jnp.where(self.l2[None] == 0, sums.weight[:, None] - p - self.intercept, jnp.nan)
        return as_fits(*solve_sums(sums, added, jnp.ones(added.shape, bool), spare))


def normal_equations(models: Sequence[LinearModel], survey: Survey) -> Fitter | None:
    model, basis = models[0], as_basis(models[0].basis)
    if len({signature(one.basis) for one in models}) > 1 or (model.intercept and model.penalize_intercept):
        return None
    columns = survey.x if model.basis is None else np.asarray(call_compiled(basis, survey.x))
    l2 = np.array([one.l2 for one in models], float)
    if not 0 < columns.shape[1] <= (survey.n_train - model.intercept if l2.min() == 0 else 4 * survey.n_train):
        return None
    centre = np.average(np.column_stack([columns, survey.y]), axis=0, weights=survey.weights) * model.intercept
    return NormalEquations(basis, centre, l2, model.intercept, model.standardize)
