"""Logistic and softmax regression by Newton's method, `theta -= H^-1 g`, for a grid over `l2`.

Large fits go first to `products.py`, which forms no `H`. For the fitters here, the design is in the frame of
`shared_frame.py`, which must be well conditioned, and the cells must have no `solver`. From fastest to most careful:

- `logistic_fixed_hessian` takes `H` from the fit to the whole pool, and starts there. For resamples and folds with
  100 rows per coefficient, none of them of high leverage.
- `logistic_warm_start` starts there too, and finds each step by conjugate gradients, with that `H` as the
  preconditioner. For resamples and folds with 5 rows per coefficient, unless the run is short.
- `logistic_newton` starts from 0 and factorises `H` at each step, as `train` does.

Each declines a training set that is ill-conditioned, has a row far from all others, or does not converge in its
budget of steps. Only the last recognises separated classes.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsl.base.classifier import class_count, membership
from jaxsl.base.fitter import Fits, Fitter, Survey, fast_path
from jaxsl.base.probabilities import log_probabilities
from jaxsl.base.status import Status
from jaxsl.base.training_sets import TrainingSets
from jaxsl.data.arrays import error_of
from jaxsl.learners.linear.fitters.products import LogisticProducts, product_fitters
from jaxsl.learners.linear.fitters.shared_frame import Reference, SharedColumns, shares_a_frame, true_width
from jaxsl.learners.linear.logistic import LogisticRegression
from jaxsl.learners.linear.model import LinearModel
from jaxsl.runtime.compiled import call_compiled
from jaxsl.runtime.precision import condition_limit
from jaxsl.solvers.gram import GramTable
from jaxsl.solvers.likelihood import Likelihood
from jaxsl.solvers.newton import by_cholesky, by_nearby_hessian, chord, newton
from jaxsl.solvers.whitening import solve_positive, whitener

LEAST_WORK_FOR_PRODUCTS = 1e6
"""Products in one Hessian for every cell of a training set. Smaller sets are fitted sooner side by side."""

LEAST_WORK_FOR_A_WARM_START = 5e8
"""Products in one Hessian for every fit of the run. With fewer, compiling the pool's fit costs more than it saves."""

_USUAL_STEPS = 8

_SMALL_CHANGE = 0.5
"""Of a score. It leaves the Hessian much as it was, and under separation every Newton step makes a larger one."""

_FAR = 1e3
"""In typical distances from the median. A nearer row cannot hide the others from Newton's method."""


class FullNewton(Fitter):
    name = "logistic_newton"

    design: SharedColumns
    pool: tuple[Float[Array, "n q"], Array] | None
    """The design and the labels, if every training set weights the same rows."""
    pool_grams: GramTable | None
    test_columns: Float[Array, "points q"] | None
    """`None` if the test points are the rows of the pool."""
    to_user: Float[Array, "q q"]
    """From `theta` to the coefficients that are penalised."""
    from_user: Float[Array, "q q"]
    l2: Float[Array, " cells"]
    padding: Float[Array, " q"] | None
    """A penalty that holds the coefficient of each padded column of zeros at 0, whatever `l2` is."""
    max_condition: float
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
        columns = jax.vmap(self.design)(x).astype(self.l2.dtype)
        return jax.vmap(self.fit_cells)(columns, y, weights.astype(self.l2.dtype))

    def problem(self, columns: Array, y: Array, weights: Array) -> Likelihood:
        """The objective for `l2 = 1`, without the penalty on padding."""
        strength = jnp.ones_like(self.to_user[0])
        if self.standardize:
            own, shares = columns @ self.from_user, weights / weights.sum()
            strength = jnp.maximum(shares @ own**2 - (shares @ own) ** 2, 0)
        return Likelihood(columns, membership(y, self.n_classes).T, weights, self.to_user, strength)

    def penalised(self, problem: Likelihood, l2: Array) -> Likelihood:
        strength = l2 * problem.strength
        return problem._replace(strength=strength if self.padding is None else strength + self.padding)

    def fit_cells(self, columns: Array, y: Array, weights: Array) -> Fits:
        problem = self.problem(columns, y, weights)
        mask = jnp.where(problem.present, 0, -jnp.inf).astype(weights.dtype)

        def fit_cell(l2: Array, cell: Array) -> Fits:
            penalised = self.penalised(problem, l2)
            theta, status, accepted = self.solve(penalised, l2, cell)
            if self.checks_far_rows:
                accepted &= ~penalised.far_rows(theta).any() | ((l2 == 0) & penalised.all_correct(theta))

            def output(columns: Array) -> Array:
                scores = theta @ columns.T
                if self.n_classes == 2:
                    scores = jnp.concatenate([jnp.zeros_like(scores), scores]).T + mask[None]
                else:
                    scores = (problem.contrasts.T @ scores).T + mask[None]
                return log_probabilities(scores) if self.needs_probabilities else scores

            fitted = output(columns)
            predictions = fitted if self.test_columns is None else output(self.test_columns)
            return Fits(predictions, error_of(self.loss, fitted, y, weights), status, accepted)

        fits = jax.vmap(fit_cell)(self.l2, jnp.arange(len(self.l2)))
        accepted = fits.accepted.all() & self.well_conditioned(problem)
        if self.pool is None:  # a training set may have a far row that the frame's sample lacked
            accepted &= jnp.abs(columns).max() <= 10 * _FAR
        return fits._replace(accepted=accepted)

    def solve(self, problem: Likelihood, l2: Array, cell: Array) -> tuple[Array, Array, Array]:
        """`theta`, the status, and whether to accept them."""
        start = jnp.zeros((self.n_classes - 1, len(self.to_user)), l2.dtype)
        theta, info = newton(problem, start, by_cholesky(self.pool_grams), self.can_separate and l2 == 0)
        return theta, jnp.asarray(info.status), (info.status != Status.MAX_STEPS.code) & jnp.isfinite(theta).all()

    def well_conditioned(self, problem: Likelihood) -> Array:
        if not self.checks_rank:
            return jnp.array(True)
        columns, weights = problem.design, problem.weights
        gram = (columns.T * weights[None]) @ columns if self.pool_grams is None else self.pool_grams(weights)
        gram = gram + self.penalised(problem, self.l2.min()).penalty_gram()
        sizes = jnp.maximum(jnp.diagonal(gram), weights.sum())
        return (sizes * (whitener(gram) ** 2).sum(axis=1)).sum() <= self.max_condition


class WarmStart(FullNewton):
    name = "logistic_warm_start"

    start: Float[Array, "cells K-1 q"]
    inverse_hessian: Float[Array, "cells m m"]

    def solve(self, problem: Likelihood, l2: Array, cell: Array) -> tuple[Array, Array, Array]:
        direction = by_nearby_hessian(self.inverse_hessian[cell], iterations=6)
        theta, info = newton(problem, self.start[cell], direction, can_separate=None, max_steps=16, tol=1e-14)
        return theta, jnp.asarray(info.status), jnp.asarray(info.status == Status.CONVERGED.code)


class FixedHessian(WarmStart):
    name = "logistic_fixed_hessian"

    def solve(self, problem: Likelihood, l2: Array, cell: Array) -> tuple[Array, Array, Array]:
        theta, settled = chord(problem, self.start[cell], self.inverse_hessian[cell], max_steps=24, tol=1e-14)
        return theta, Status.CONVERGED.where(True), settled


def _pool_fits(fitter: FullNewton, columns: Array, y: Array, weights: Array) -> tuple[Array, Array, Array]:
    """For each penalty: a rough fit to all rows, its inverse Hessian, and whether it was found.

    The penalties are taken from the largest down, and each starts where the last ended.
    """
    unit = fitter.problem(columns, y, weights)

    def largest(changes: Array) -> Array:
        return jnp.where(weights[None] > 0, jnp.abs(changes), 0).max()

    def fit(state: tuple[Array, ...], l2: Array) -> tuple[tuple[Array, ...], tuple[Array, Array, Array]]:
        problem = fitter.penalised(unit, l2)
        penalty = problem.penalty_hessian()

        def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
            theta, at, bare, _, steps = state  # `bare` is the likelihood's Hessian, last taken at the scores `at`
            _, gradient, curvature = problem.evaluate(theta, scores := problem.scores(theta))
            near = largest(scores - at) < _SMALL_CHANGE
            at, bare = jax.lax.cond(near, lambda: (at, bare), lambda: (scores, problem.hessian(curvature) - penalty))
            change = solve_positive(bare + penalty, gradient.reshape(-1)).reshape(theta.shape)
            return theta - change, at, bare, largest(problem.scores(change)) < _SMALL_CHANGE / 2, steps + 1

        start = *state, jnp.array(False), jnp.int32(0)
        theta, at, bare, found, _ = jax.lax.while_loop(lambda state: ~state[3] & (state[4] < 20), step, start)
        v = whitener(bare + penalty)
        return (theta, at, bare), (theta, v @ v.T, found)

    order, zeros = jnp.argsort(-fitter.l2), jnp.zeros((fitter.n_classes - 1, columns.shape[1]), columns.dtype)
    start = zeros, unit.scores(zeros) + jnp.inf, jnp.eye(zeros.size, dtype=zeros.dtype)
    fits = jax.lax.scan(fit, start, fitter.l2[order])[1]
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
def logistic_fitters(models: Sequence[LinearModel], survey: Survey) -> Iterator[Fitter]:
    n, q = survey.n_rows, models[0].n_coefficients(survey.x.shape[1])
    work = len(models) * n * (q * (class_count(models[0]) - 1)) ** 2
    # Starting from the pool's fit is faster where its Hessian can stay fixed, at 100 rows per coefficient. With too few
    # penalties to fill a matrix product, it is faster wherever it applies, from 5 rows per coefficient.
    pool_serves = survey.pooled and n >= (100 if len(models) > 3 else 5) * q
    if work >= LEAST_WORK_FOR_PRODUCTS and not (
        pool_serves and work * survey.replicates >= LEAST_WORK_FOR_A_WARM_START
    ):
        yield from product_fitters(LogisticProducts, models, survey)
    yield from _hessian_fitters(models, survey)


def _hessian_fitters(models: Sequence[LinearModel], survey: Survey) -> list[Fitter]:
    model, n, dtype = models[0], survey.n_train, survey.dtype
    q = true_width(model, survey)
    if model.solver is not None or not shares_a_frame(model) or not 0 < q <= 4 * n:
        return []
    l2 = np.array([one.l2 for one in models], dtype=float)
    reference = Reference(model, survey, most_columns=4 * survey.n_rows)
    mix, condition = reference.whitening(l2.min(), model.standardize)
    if not condition < 1e6 or (q > n and l2.min() == 0):
        return []

    columns, to_user = (reference.columns @ mix).astype(dtype, copy=False), reference.to_user @ mix
    pooled, max_condition = survey.pooled and len(columns) <= 2 * survey.n_rows, condition_limit(dtype)
    width, padding = columns.shape[1], reference.padding
    # A penalty that acts in every direction keeps each training set well conditioned, whatever rows it lacks.
    penalty_by_direction = l2.min() * np.linalg.svd(to_user, compute_uv=False)[: q - model.has_free_intercept] ** 2
    penalty_suffices = np.all(penalty_by_direction * max_condition > q * reference.expected_weights.sum())
    n_grams = survey.replicates * len(l2) * _USUAL_STEPS
    fields: dict[str, Any] = dict(
        design=reference.mixed(mix),
        pool=(columns, survey.y) if pooled else None,
        pool_grams=GramTable(columns, dtype) if pooled and GramTable.pays(len(columns), width, n_grams) else None,
        test_columns=None if pooled and survey.x_test is survey.x else (reference.test_columns @ mix).astype(dtype),
        to_user=to_user.astype(dtype),
        from_user=np.linalg.solve(mix, reference.from_user).astype(dtype),
        l2=l2.astype(dtype),
        padding=None if padding is None else (padding * reference.expected_weights.sum()).astype(dtype),
        max_condition=max_condition,
        loss=survey.loss,
        needs_probabilities=survey.needs_probabilities,
        n_classes=class_count(model),
        standardize=model.standardize,
        can_separate=bool(l2.min() == 0),
        checks_rank=bool(model.standardize or padding is not None or survey.padded_rows or not penalty_suffices),
        checks_far_rows=_has_far_row(survey.x) or _has_far_row(reference.columns),
    )
    full_newton = FullNewton(**fields)
    work = survey.replicates * len(l2) * len(columns) * (width * (class_count(model) - 1)) ** 2
    if not pooled or survey.n_rows < 5 * width or work < LEAST_WORK_FOR_A_WARM_START:
        return [full_newton]
    weights = reference.expected_weights.astype(dtype)
    start, inverse_hessian, found = jax.device_get(call_compiled(_pool_fits, full_newton, columns, survey.y, weights))
    if not found.all() or not np.isfinite(inverse_hessian).all():
        return [full_newton]

    fields |= dict(start=start, inverse_hessian=inverse_hessian)
    fitters: list[Fitter] = [WarmStart(**fields), full_newton]
    # Reusing the pool's Hessian is safe only if no single row can change it much. The columns are whitened, so a
    # row's leverage is its squared length over n.
    largest_leverage = np.einsum("ij,ij->i", columns, columns).max() / n
    if n >= 100 * width and largest_leverage <= 4 / q and not survey.padded_rows:
        # It would hardly move a fit in a direction that the set's own rows say little about, so such sets are declined.
        fields |= dict(checks_rank=True, max_condition=min(max_condition, 100.0 * q))
        fitters.insert(0, FixedHessian(**fields))
    return fitters
