"""Fast ways to fit logistic regression, with a grid of penalties, to a chunk of training sets."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, Float

from jaxsl.core.arrays import mean_loss
from jaxsl.core.compiled import call_compiled
from jaxsl.core.precision import condition_limit
from jaxsl.core.trees import cast, replace
from jaxsl.fitters.base import Fits, Fitter, Survey
from jaxsl.fitters.gram import GramTable
from jaxsl.fitters.shared_frame import Reference, SharedColumns, shares_a_frame
from jaxsl.fitters.table import fast_path
from jaxsl.fitters.training_sets import TrainingSets
from jaxsl.models.classifier import membership
from jaxsl.models.linear.base import LinearModel
from jaxsl.models.linear.logistic_regression import LogisticRegression
from jaxsl.models.probabilities import log_probabilities
from jaxsl.models.traits import class_count
from jaxsl.solvers.newton import Likelihood, by_cholesky, by_conjugate_gradients, chord, newton
from jaxsl.solvers.status import Status
from jaxsl.solvers.whitening import solve_positive, whitener

_NEAR = 0.5  # the most that any score may change. Under separation, each Newton step changes some by more.
_FAR = 1e3  # in usual distances from the middle. A nearer row cannot hide the others from Newton's method.


class _Newton(Fitter):
    """The steps of `train`, in a frame that all training sets share."""

    name = "logistic_newton"

    design: SharedColumns
    pool: tuple[Float[Array, "n q"], Array] | None
    """The design and the labels, if every training set weights the same rows."""
    table: GramTable | None
    test_columns: Float[Array, "points q"] | None
    """`None` if the test points are the rows of the pool."""
    root: Float[Array, "q q"]
    from_user: Float[Array, "q q"]
    l2: Float[Array, " cells"]
    limit: float
    loss: Callable[[Array, Array], Array]
    needs_probabilities: bool
    n_classes: int
    standardize: bool
    can_separate: bool
    checks_rank: bool
    checks_far_rows: bool
    """Whether the shared frame was fixed from a sample with a far row. `train` takes the fits that it may mislead."""

    def __call__(self, sets: TrainingSets) -> Fits:
        if self.pool is not None:
            return jax.vmap(self.fit_cells, (None, None, 0))(*self.pool, sets.pool_weights().astype(self.l2.dtype))
        x, y, weights = sets.arrays()
        return jax.vmap(self.fit_cells)(
            jax.vmap(self.design)(x).astype(self.l2.dtype), y, weights.astype(self.l2.dtype)
        )

    def problem(self, columns: Array, y: Array, weights: Array) -> Likelihood:
        """With a penalty of 1."""
        strength = jnp.ones_like(self.root[0])
        if self.standardize:
            own, shares = columns @ self.from_user, weights / weights.sum()
            strength = jnp.maximum(shares @ own**2 - (shares @ own) ** 2, 0)
        return Likelihood(columns, membership(y, self.n_classes).T, weights, self.root, strength)

    def fit_cells(self, columns: Array, y: Array, weights: Array) -> Fits:
        problem = self.problem(columns, y, weights)
        mask = jnp.where(problem.present, 0, -jnp.inf).astype(weights.dtype)

        def fit_cell(l2: Array, cell: Array) -> Fits:
            penalised = problem._replace(strength=l2 * problem.strength)
            theta, status, done = self.solve(penalised, l2, cell)
            if self.checks_far_rows:
                done &= ~penalised.far_rows(theta).any() | ((l2 == 0) & penalised.all_correct(theta))

            def output(columns: Array) -> Array:
                scores = theta @ columns.T
                by_class = (
                    jnp.concatenate([jnp.zeros_like(scores), scores])
                    if len(theta) == 1
                    else problem.contrasts.T @ scores
                )
                scores = jnp.asarray(by_class).T + mask[None]
                return log_probabilities(scores) if self.needs_probabilities else scores

            fitted = output(columns)
            predictions = fitted if self.test_columns is None else output(self.test_columns)
            return Fits(predictions, mean_loss(self.loss(fitted, y), weights), status, done)

        outcome = jax.vmap(fit_cell)(self.l2, jnp.arange(len(self.l2)))
        done = outcome.accepted.all() & self.well_conditioned(problem)
        if self.pool is None:  # a training set may have a far row that the frame's sample lacked
            done &= jnp.abs(columns).max() <= 10 * _FAR
        return outcome._replace(accepted=done)

    def solve(self, problem: Likelihood, l2: Array, cell: Array) -> tuple[Array, Array, Array]:
        start = jnp.zeros((self.n_classes - 1, len(self.root)), l2.dtype)
        theta, info = newton(problem, start, by_cholesky(self.table), self.can_separate and l2 == 0)
        return theta, jnp.asarray(info.status), (info.status != Status.MAX_STEPS.code) & jnp.isfinite(theta).all()

    def well_conditioned(self, problem: Likelihood) -> Array:
        if not self.checks_rank:
            return jnp.array(True)
        columns, weights = problem.design, problem.weights
        gram = (columns.T * weights[None]) @ columns if self.table is None else self.table(weights)
        gram = gram + self.l2.min() * problem.penalty_gram()
        return (jnp.maximum(jnp.diagonal(gram), weights.sum()) * (whitener(gram) ** 2).sum(axis=1)).sum() <= self.limit


class _NearTheWholeFit(_Newton):
    """Starts from the fit to all rows, whose Hessian preconditions conjugate gradients: nothing is factorised."""

    name = "logistic_warm_start"

    start: Float[Array, "cells K-1 q"]
    inverse: Float[Array, "cells m m"]

    def solve(self, problem: Likelihood, l2: Array, cell: Array) -> tuple[Array, Array, Array]:
        direction = by_conjugate_gradients(self.inverse[cell], iterations=6)
        theta, info = newton(problem, self.start[cell], direction, can_separate=None, max_steps=16, tol=1e-14)
        return theta, jnp.asarray(info.status), jnp.asarray(info.status == Status.CONVERGED.code)


class _VeryNearTheWholeFit(_NearTheWholeFit):
    """With many rows per coefficient, that Hessian can stand for the training set's own."""

    name = "logistic_fixed_hessian"

    def solve(self, problem: Likelihood, l2: Array, cell: Array) -> tuple[Array, Array, Array]:
        theta, settled = chord(problem, self.start[cell], self.inverse[cell], max_steps=24, tol=1e-14)
        return theta, Status.CONVERGED.where(True), settled


def _whole_fits(way: _Newton, columns: Array, y: Array, shares: Array) -> tuple[Array, Array, Array]:
    """For each penalty, from the largest down: a rough fit to all rows, its inverse Hessian, and if it was found."""
    unit = way.problem(columns, y, shares)

    def largest(changes: Array) -> Array:
        return jnp.where(shares[None] > 0, jnp.abs(changes), 0).max()

    def fit(state: tuple[Array, ...], l2: Array) -> tuple[tuple[Array, ...], tuple[Array, Array, Array]]:
        problem = unit._replace(strength=l2 * unit.strength)
        penalty = problem.penalty_hessian()

        def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
            theta, at, bare, _, steps = state
            _, gradient, curvature = problem.evaluate(theta, scores := problem.scores(theta))
            near = largest(scores - at) < _NEAR  # to where the Hessian was last taken, which will then do
            at, bare = jax.lax.cond(near, lambda: (at, bare), lambda: (scores, problem.hessian(curvature) - penalty))
            change = solve_positive(bare + penalty, gradient.reshape(-1)).reshape(theta.shape)
            return theta - change, at, bare, largest(problem.scores(change)) < _NEAR / 2, steps + 1

        start = *state, jnp.array(False), jnp.int32(0)
        theta, at, bare, found, _ = jax.lax.while_loop(lambda state: ~state[3] & (state[4] < 20), step, start)
        v = whitener(bare + penalty)
        return (theta, at, bare), (theta, v @ v.T, found)

    order, zeros = jnp.argsort(-way.l2), jnp.zeros((way.n_classes - 1, columns.shape[1]), columns.dtype)
    start = zeros, unit.scores(zeros) + jnp.inf, jnp.eye(zeros.size, dtype=zeros.dtype)
    fits = jax.lax.scan(fit, start, way.l2[order])[1]
    return jax.tree.map(lambda array: array[jnp.argsort(order)], fits)


def _has_far_row(columns: np.ndarray) -> bool:
    """Whether some value is far from its column's median, beside the usual distance of those that differ from it."""
    sample = columns[:: max(len(columns) // 256, 1)]
    middle = np.median(sample, axis=0)
    distances = np.sort(np.abs(sample - middle), axis=0)
    ties = (distances == 0).sum(axis=0)
    usual = np.take_along_axis(distances, ((ties + len(sample) - 1) // 2)[None], axis=0)[0]
    reach = np.maximum(columns.max(axis=0) - middle, middle - columns.min(axis=0))
    return bool((reach > _FAR * usual).any())


@fast_path(LogisticRegression, sweeps=("l2",))
def logistic_fitters(cells: Sequence[LinearModel], survey: Survey) -> list[Fitter]:
    """The applicable solvers, fastest first."""
    model, n = cells[0], survey.n_train
    q = model.n_coefficients(survey.x.shape[1])
    if model.solver is not None or not shares_a_frame(model) or not 0 < q <= 4 * n:
        return []
    l2, dtype = np.array([cell.l2 for cell in cells], dtype=float), model.dtype or "float64"
    reference = Reference(model, survey)
    mix, condition = reference.whitening(l2.min(), model.standardize)
    if not condition < 1e6 or (q > n and l2.min() == 0):
        return []

    columns, y, root = (reference.columns @ mix).astype(dtype, copy=False), survey.y, reference.to_user @ mix
    pooled = survey.pooled and len(columns) <= 2 * n
    limit = condition_limit(dtype)
    # A penalty that is felt in every direction keeps each training set well conditioned, whatever rows it lacks.
    felt = np.linalg.svd(root, compute_uv=False)[: q - model.has_free_intercept]
    checks_rank = model.standardize or not np.all(l2.min() * felt**2 * limit > q * reference.shares.sum())
    fields: tuple[Any, ...] = (
        replace(reference.design, mix=mix),
        (columns, y) if pooled else None,
        GramTable(columns, dtype) if pooled and GramTable.fits(len(columns), q) else None,
        None if pooled and survey.x_test is survey.x else (reference.test_columns @ mix).astype(dtype),
        *cast((root, scipy.linalg.solve_triangular(mix, reference.from_user), l2), dtype),
        limit,
        survey.loss,
        survey.needs_probabilities,
        class_count(model),
        model.standardize,
        bool(l2.min() == 0),
        bool(checks_rank),
        _has_far_row(survey.x) or _has_far_row(reference.columns),
    )
    careful = _Newton(*fields)
    if not pooled or n < 5 * q:
        return [careful]
    whole = call_compiled(_whole_fits, careful, columns, y, reference.shares.astype(dtype))
    start, inverse, found = jax.device_get(whole)
    if not found.all() or not np.isfinite(inverse).all():
        return [careful]
    near: list[Any] = [*fields, start, inverse]
    # A fixed Hessian would hardly move a fit in a direction that its own rows say little about.
    very_near = replace(_VeryNearTheWholeFit(*near), checks_rank=True, limit=min(limit, 100.0 * q))
    no_row_counts_much = n >= 100 * q and np.einsum("ij,ij->i", columns, columns).max() <= 4 * n / q
    return [*[very_near] * bool(no_row_counts_much), _NearTheWholeFit(*near), careful]
