"""Fast ways to fit logistic regression, with a grid of penalties, to a chunk of training sets."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, Float, PRNGKeyArray

from jaxsl.core.precision import condition_limit
from jaxsl.core.trees import call_compiled, cast, replace
from jaxsl.models.base import Outcome, Setting, Shortcut, mean_loss
from jaxsl.models.classifier import membership
from jaxsl.models.gram import GramTable
from jaxsl.models.linear.base import LinearModel
from jaxsl.models.linear.shared_frame import Reference, SharedColumns, shares_a_frame
from jaxsl.solvers.newton import Likelihood, by_cholesky, by_conjugate_gradients, newton
from jaxsl.solvers.status import Status
from jaxsl.solvers.whitening import solve_positive, whitener


def log_probabilities(scores: Float[Array, "*rows K"]) -> Float[Array, "*rows K"]:
    if scores.shape[-1] > 2:
        return jax.nn.log_softmax(scores, axis=-1)
    odds = scores[..., 1] - scores[..., 0]
    total = jax.lax.optimization_barrier(jnp.log1p(jnp.exp(-jnp.where(odds > 0, odds, -odds))))
    return jnp.stack([jnp.where(odds > 0, -odds, 0) - total, jnp.where(odds > 0, 0, odds) - total], axis=-1)


class _Newton(Shortcut):
    """The steps of `train`, in a frame that all training sets share."""

    design: SharedColumns
    pool: tuple[Float[Array, "n q"], Array] | None
    """The design and the labels, if every training set weights the same rows."""
    table: GramTable | None
    test_columns: Float[Array, "points q"]
    root: Float[Array, "q q"]
    from_user: Float[Array, "q q"]
    l2: Float[Array, " cells"]
    limit: float
    loss: Callable[[Array, Array], Array]
    n_classes: int
    standardize: bool
    can_separate: bool
    checks_rank: bool

    @property
    def pooled(self) -> bool:
        return self.pool is not None

    def __call__(self, keys: PRNGKeyArray, x: Any, y: Any, weights: Array) -> Outcome:
        weights = weights.astype(self.l2.dtype)
        if self.pool is not None:
            return jax.vmap(self.fit_cells, (None, None, 0))(*self.pool, weights)
        return jax.vmap(self.fit_cells)(jax.vmap(self.design)(x).astype(weights.dtype), y, weights)

    def problem(self, columns: Array, y: Array, weights: Array) -> Likelihood:
        """With a penalty of 1."""
        strength = jnp.ones_like(self.root[0])
        if self.standardize:
            own, shares = columns @ self.from_user, weights / weights.sum()
            strength = jnp.maximum(shares @ own**2 - (shares @ own) ** 2, 0)
        return Likelihood(columns, membership(y, self.n_classes).T, weights, self.root, strength)

    def fit_cells(self, columns: Array, y: Array, weights: Array) -> Outcome:
        problem = self.problem(columns, y, weights)
        mask = jnp.where(problem.present, 0, -jnp.inf).astype(weights.dtype)

        def fit_cell(l2: Array, cell: Array) -> Outcome:
            theta, status, done = self.solve(problem._replace(strength=l2 * problem.strength), l2, cell)

            def output(columns: Array) -> Array:
                scores = theta @ columns.T
                by_class = (
                    jnp.concatenate([jnp.zeros_like(scores), scores])
                    if len(theta) == 1
                    else problem.contrasts.T @ scores
                )
                return log_probabilities(jnp.asarray(by_class).T + mask[None])

            return Outcome(output(self.test_columns), mean_loss(self.loss(output(columns), y), weights), status, done)

        outcome = jax.vmap(fit_cell)(self.l2, jnp.arange(len(self.l2)))
        return outcome._replace(done=outcome.done.all() & self.well_conditioned(problem))

    def solve(self, problem: Likelihood, l2: Array, cell: Array) -> tuple[Array, Array, Array]:
        start = jnp.zeros((self.n_classes - 1, len(self.root)), l2.dtype)
        theta, info = newton(problem, start, by_cholesky(self.table), self.can_separate and l2 == 0)
        return theta, jnp.asarray(info.status), (info.status != Status.MAX_STEPS.code) & jnp.isfinite(theta).all()

    def well_conditioned(self, problem: Likelihood) -> Array:
        if not self.checks_rank:
            return jnp.array(True)
        columns, weights = problem.design, problem.weights
        gram = (columns.T * weights[None]) @ columns if self.table is None else self.table(weights)
        gram = gram + self.l2.min() * (self.root.T * problem.strength[None]) @ self.root
        return (jnp.maximum(jnp.diagonal(gram), weights.sum()) * (whitener(gram) ** 2).sum(axis=1)).sum() <= self.limit


class _NearTheWholeFit(_Newton):
    """Starts from the fit to all rows, whose Hessian preconditions conjugate gradients: nothing is factorised."""

    start: Float[Array, "cells K-1 q"]
    inverse: Float[Array, "cells m m"]
    iterations: int

    def solve(self, problem: Likelihood, l2: Array, cell: Array) -> tuple[Array, Array, Array]:
        direction = by_conjugate_gradients(self.inverse[cell], self.iterations)
        theta, info = newton(problem, self.start[cell], direction, can_separate=None, max_steps=16, tol=1e-14)
        return theta, jnp.asarray(info.status), jnp.asarray(info.status == Status.CONVERGED.code)


def _whole_fits(way: _Newton, columns: Array, y: Array, shares: Array) -> tuple[Array, Array, Array]:
    """For each penalty, from the largest down: the fit to all rows, its inverse Hessian, and its status."""
    unit = way.problem(columns, y, shares)

    def fit(state: tuple[Array, ...], l2: Array) -> tuple[tuple[Array, ...], tuple[Array, Array, Array]]:
        (theta, at, bare), problem = state, unit._replace(strength=l2 * unit.strength)

        def solve() -> tuple[Array, Array, Array, Array]:
            found, info = newton(problem, start, by_cholesky(), l2 == 0, tol=1e-2)
            curvature = problem.evaluate(found, problem.scores(found))[2]
            return found, found, problem.hessian(curvature) - problem.penalty_hessian(), jnp.asarray(info.status)

        # While the fit stays near where the Hessian was last taken, one step with that Hessian will do.
        gradient = problem.evaluate(theta, problem.scores(theta))[1]
        near = theta - solve_positive(bare + problem.penalty_hessian(), gradient.reshape(-1)).reshape(theta.shape)
        start = jnp.where(jnp.linalg.norm(near - at) < 1, near, theta)
        close = (jnp.linalg.norm(near - at) < 0.1) & (l2 > 0)
        theta, at, bare, status = jax.lax.cond(close, lambda: (near, at, bare, jnp.int32(0)), solve)
        v = whitener(bare + problem.penalty_hessian())
        return (theta, at, bare), (theta, v @ v.T, status)

    order, zeros = jnp.argsort(-way.l2), jnp.zeros((way.n_classes - 1, columns.shape[1]), columns.dtype)
    fits = jax.lax.scan(fit, (zeros, zeros + jnp.inf, jnp.eye(zeros.size, dtype=zeros.dtype)), way.l2[order])[1]
    return jax.tree.map(lambda array: array[jnp.argsort(order)], fits)


def logistic_shortcuts(cells: Sequence[LinearModel], n_classes: int, setting: Setting) -> list[Shortcut]:
    """The applicable solvers, fastest first."""
    model, n = cells[0], setting.n_train
    q = model.n_coefficients(setting.x.shape[1])
    if not shares_a_frame(model) or not 0 < q <= 4 * n:
        return []
    l2, dtype = np.array([cell.l2 for cell in cells], dtype=float), model.dtype or "float64"
    reference = Reference(model, setting)
    mix, condition = reference.whitening(l2.min(), model.standardize)
    if not condition < 1e6 or (q > n and l2.min() == 0):
        return []

    columns, y, root = reference.columns @ mix, setting.y, reference.to_user @ mix
    pooled = setting.pooled and len(columns) <= 2 * n
    limit = condition_limit(dtype)
    # A penalty that is felt in every direction keeps each training set well conditioned, whatever rows it lacks.
    felt = np.linalg.svd(root, compute_uv=False)[: q - (model.intercept and not model.penalize_intercept)]
    checks_rank = model.standardize or not np.all(l2.min() * felt**2 * limit > q * reference.shares.sum())
    fields: tuple[Any, ...] = (
        replace(reference.design, mix=mix),
        (columns.astype(dtype), y) if pooled else None,
        GramTable(columns, dtype) if pooled and GramTable.fits(len(columns), q) else None,
        *cast((reference.test_columns @ mix, root, scipy.linalg.solve_triangular(mix, reference.from_user), l2), dtype),
        limit,
        setting.loss,
        n_classes,
        model.standardize,
        bool(l2.min() == 0),
        bool(checks_rank),
    )
    careful = _Newton(*fields)
    if not pooled or n < 5 * q:
        return [careful]
    whole = call_compiled(_whole_fits, careful, columns.astype(dtype), y, reference.shares.astype(dtype))
    start, inverse, status = jax.device_get(whole)
    if status.any() or not np.isfinite(inverse).all():
        return [careful]
    near: list[Any] = [*fields, start, inverse]
    return [_NearTheWholeFit(*near, iterations=2 if n >= 100 * q else 6), careful]
