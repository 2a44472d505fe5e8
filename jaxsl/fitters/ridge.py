"""Fast ways to fit a grid of least-squares models to a chunk of training sets."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, Float, Int

from jaxsl.core.precision import condition_limit
from jaxsl.core.trees import cast, replace
from jaxsl.fitters.base import Fits, Fitter, Survey
from jaxsl.fitters.gram import Grams, grams_of, worth_pooling
from jaxsl.fitters.ridge_dual import dual_fitters
from jaxsl.fitters.ridge_folds import from_blocks
from jaxsl.fitters.ridge_leverage import by_leverage
from jaxsl.fitters.shared_frame import Reference, SharedColumns, shares_a_frame
from jaxsl.fitters.table import fast_path
from jaxsl.fitters.training_sets import TrainingSets
from jaxsl.models.linear.base import LinearModel
from jaxsl.models.linear.linear_regression import LinearRegression
from jaxsl.solvers.ridge_batches import Solutions, solve_by_cholesky, solve_by_orthogonalising, solve_path
from jaxsl.solvers.whitening import UNROLLED


class _Ridge(Fitter):
    design: SharedColumns
    test_columns: Float[Array, "points q"]
    y_centre: float
    table: Grams | None
    l2: Float[Array, " penalties"]
    cells: Int[Array, " cells"]
    """Each cell's place among the penalties by widths."""
    limit: float
    """The largest condition number to accept."""
    standardize: bool

    @property
    def readout(self) -> Array:
        return self.test_columns

    def __call__(self, sets: TrainingSets) -> Fits:
        x, y, weights = sets.arrays() if self.table is None else (None, None, sets.pool_weights())
        theta, rss, condition = self.solve(x, y, weights.astype(self.l2.dtype))
        theta = theta.reshape(len(weights), -1, theta.shape[-1])[:, self.cells].astype(float)
        if self.design.model.intercept:
            theta = theta + jnp.eye(1, theta.shape[-1])[None] * (self.y_centre / self.design.mix[0, 0])
        train_error = rss.reshape(len(weights), -1)[:, self.cells] / weights.sum(axis=1, keepdims=True)
        return Fits(theta, train_error, jnp.zeros(train_error.shape, jnp.int32), condition <= self.limit)

    def solve(self, x: Any, y: Any, weights: Array) -> Solutions:
        raise NotImplementedError

    def columns(self, x: Array, y: Array, weights: Array) -> Float[Array, "q+1 *rows"]:
        """The weighted columns of `[design | y]`, for rows along any two axes."""
        model, frame, mix = self.design.model, self.design.frame, self.design.mix
        own = model.columns(frame, x.reshape(y.size, -1)).T
        parts = jnp.ones((int(model.intercept), y.size)), own, y.reshape(1, -1) - self.y_centre
        stacked = jnp.concatenate(jax.lax.optimization_barrier(parts))  # fused, it would go an entry at a time
        mixed = jnp.pad(mix, ((0, 1), (0, 1))).at[-1, -1].set(1).T @ stacked
        return mixed.reshape(-1, *y.shape).astype(weights.dtype) * jnp.sqrt(weights)[None]

    def gram(self, x: Any, y: Any, weights: Array) -> Float[Array, "sets q+1 q+1"]:
        if self.table is not None:
            return self.table(weights)
        if len(self.design.mix) <= UNROLLED:  # so few columns are handled faster with the rows on the vector lanes
            columns = self.columns(x, y, weights).swapaxes(0, 1)
            return columns @ columns.mT
        design = self.design(x.reshape(y.size, -1)).reshape(*y.shape, -1)
        rows = jnp.concatenate([design, y[..., None] - self.y_centre], axis=-1).astype(weights.dtype)
        rows = rows * jnp.sqrt(weights)[..., None]
        return rows.mT @ rows


class _Cholesky(_Ridge):
    name = "ridge_cholesky"

    widths: Float[Array, "widths q"]
    penalty: Float[Array, "1 q q+1"] | None
    from_user: Float[Array, "q q"]
    typical: Array

    def solve(self, x: Any, y: Any, weights: Array) -> Solutions:
        gram, penalty = self.gram(x, y, weights), self.penalty
        if self.standardize and penalty is not None:
            squares = (self.from_user[None] * (_centred(gram[:, :-1, :-1]) @ self.from_user)).sum(axis=1)
            penalty = penalty * jnp.sqrt(jnp.maximum(squares, 0) / weights.sum(axis=1, keepdims=True))[..., None]
        return solve_by_cholesky(gram, penalty, self.l2, self.widths, self.typical)


class _Orthogonalised(_Cholesky):
    name = "ridge_gram_schmidt"

    def solve(self, x: Any, y: Any, weights: Array) -> Solutions:
        columns = self.columns(x.swapaxes(0, 1), y.T, weights.T)
        return solve_by_orthogonalising(columns, self.penalty, self.l2, self.widths, self.typical)


class _Path(_Ridge):
    """Its design is in the user's coordinates, where the penalty is a plain sum of squares."""

    name = "ridge_path"

    typical: Float[Any, " q"]
    """Each column's usual sum of squares. One that is far below it holds only rounding, and must not be scaled up."""

    def solve(self, x: Any, y: Any, weights: Array) -> Solutions:
        gram, model = self.gram(x, y, weights), self.design.model
        sizes = jnp.diagonal(gram, axis1=1, axis2=2)[:, :-1]
        if not model.has_free_intercept:
            return solve_path(gram, self.l2, sizes.sum(axis=1))
        centred, means = _centred(gram)[:, 1:, 1:], gram[:, 0, 1:] / gram[:, 0, :1]
        scale = jnp.ones_like(means)
        if self.standardize:
            scale = jax.lax.rsqrt(jnp.diagonal(centred, axis1=1, axis2=2) / gram[:, 0, :1]).at[:, -1].set(1)
            sizes = jnp.maximum(sizes, self.typical[None])
        found = solve_path(
            centred * scale[:, None] * scale[:, :, None], self.l2, (sizes[:, 1:] * scale[:, :-1] ** 2).sum(axis=1)
        )
        slope = found.theta * scale[:, None, None, :-1]
        level = means[:, None, None, -1:] - (slope * means[:, None, None, :-1]).sum(axis=-1, keepdims=True)
        return found._replace(theta=jnp.concatenate([level, slope], axis=-1))


def _centred(gram: Array) -> Array:
    """The Gram matrices after projecting out the first column, which is constant."""
    return gram - gram[:, :, :1] * gram[:, :1, :] / gram[:, :1, :1]


@fast_path(LinearRegression, sweeps=("l2", "basis.degree"))
def ridge_fitters(cells: Sequence[LinearModel], survey: Survey) -> Iterator[Fitter]:
    if cells[0].solver is not None or not shares_a_frame(cells[0]):
        return
    if survey.splits and (
        for_folds := by_leverage(cells, survey, survey.splits) or from_blocks(cells, survey, survey.splits)
    ):
        yield for_folds
    yield from _for_any_sets(cells, survey)


def _for_any_sets(cells: Sequence[LinearModel], survey: Survey) -> list[Fitter]:
    """The applicable solvers, fastest first."""
    sizes, size_of = np.unique([cell.n_coefficients(survey.x.shape[1]) for cell in cells], return_inverse=True)
    model, q, n = cells[int(np.argmax(size_of))], int(sizes[-1]), survey.n_train
    if q == 0:
        return []
    l2, l2_of = np.unique([float(cell.l2) for cell in cells], return_inverse=True)
    dtype = model.dtype or "float64"
    gram_limit, direct_limit = condition_limit(dtype), np.finfo(dtype).eps.item() ** -0.5
    if q > n and len(sizes) == 1 and (dual := dual_fitters(model, l2[l2_of], survey, gram_limit)):
        return dual
    if q > (n if l2[0] == 0 else max(4 * n, 64)):  # never of full rank, or much cheaper in the span of the rows
        return []
    reference = Reference(model, survey)
    mix, condition = reference.whitening(l2[0], model.standardize)
    if not condition < 1e9:
        return []

    direct_limit = min(direct_limit, 1e12 / condition)  # whitening has magnified the columns' rounding
    use_table = survey.pooled and worth_pooling(len(survey.x), q + 1, n)
    mean = float(np.average(survey.y, weights=survey.weights)) if model.intercept else 0.0

    def shared(mix: np.ndarray, y_centre: float, use_table: bool, limit: float) -> list[Any]:
        table = grams_of(np.column_stack([reference.columns @ mix, survey.y - y_centre]), dtype) if use_table else None
        design = replace(reference.design, mix=mix)
        places = (l2_of * len(sizes) + size_of).astype(np.int32)
        test_columns = reference.test_columns @ mix
        return [design, test_columns, y_centre, table, l2.astype(dtype), places, limit, model.standardize]

    offset = -mean * np.eye(q, 1) * model.penalize_intercept
    whitened: Any = cast(
        (
            (np.arange(q) < sizes[:, None]).astype(float),
            np.column_stack([reference.to_user @ mix, offset])[None] if l2[-1] > 0 else None,
            scipy.linalg.solve_triangular(mix, reference.from_user),
            np.asarray(reference.shares.sum()),
        ),
        dtype,
    )
    tiers: list[Fitter] = []
    if len(sizes) == 1 and len(l2) >= 6 and q > 12 and _path_condition(reference, l2[0], model) < gram_limit / 10:
        fields = shared(reference.from_user, 0.0 if model.penalize_intercept else mean, use_table, gram_limit)
        typical = reference.shares @ (reference.columns @ reference.from_user) ** 2
        tiers.append(_Path(*fields, typical=typical.astype(dtype)))
    can_orthogonalise = q <= UNROLLED and not (model.standardize and l2[-1] > 0)
    if not can_orthogonalise or use_table or len(l2) > 2 or n >= 8 * q:
        tiers.append(_Cholesky(*shared(mix, mean, use_table, min(gram_limit, direct_limit**2)), *whitened))
    if can_orthogonalise:
        tiers.append(_Orthogonalised(*shared(mix, mean, False, direct_limit), *whitened))
    return tiers


def _path_condition(reference: Reference, l2: float, model: LinearModel) -> float:
    rows = np.sqrt(reference.shares)[:, None] * reference.columns @ reference.from_user
    if model.standardize:
        rows = rows * np.sqrt(reference.shares.sum()) / np.maximum(np.linalg.norm(rows, axis=0), 1e-300)
    values = np.linalg.eigvalsh(rows.T @ rows)
    return values.sum() / max(values[0] + l2, 1e-16 * values.sum(), 1e-300)
