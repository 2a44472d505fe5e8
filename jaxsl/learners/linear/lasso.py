"""The fit of any linear model with an `l1` penalty.

Under squared error, one exact lasso path gives it. For another loss, each step of Newton's method solves such a lasso,
on the loss's quadratic approximation (Lee, Sun and Saunders, 2014).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxsl.base.basis import as_basis
from jaxsl.base.status import Info, Status
from jaxsl.data.arrays import ROUNDING, weighted_mean
from jaxsl.learners.linear.dense_net import dense_net
from jaxsl.learners.linear.lasso_path import lasso_path, violation
from jaxsl.learners.linear.model import Frame, LinearModel, LinearParams
from jaxsl.learners.linear.own_objective import check_objective
from jaxsl.learners.linear.quadratic import Inverse, Quadratic, is_wide
from jaxsl.runtime.devices import unbatched_on_cpu
from jaxsl.runtime.effort import only_if
from jaxsl.solvers.damped_newton import MAX_STEPS, End, Step, damped_newton

RowLoss = Callable[[Array, Any], Array]
"""Of one row's scores and its label. It is never below 0."""


class Design(NamedTuple):
    """The user's own columns, since `l1` acts on their coefficients. The constant, if there is one, comes first."""

    frame: Frame
    columns: Float[Array, "n q"]
    costs: Float[Array, " q"]
    """The penalty is `l1 * costs @ |theta| + l2 * ridge @ theta^2`."""
    ridge: Float[Array, " q"]


def design_of(model: LinearModel, key: PRNGKeyArray, x: Array, weights: Array) -> Design:
    basis, present = as_basis(model.basis), weights[:, None] > 0
    frame = Frame(basis.state_for(key, x, weights))
    columns = jnp.where(present, model.columns(frame, x), 0)
    if model.standardize:
        frame = frame._replace(spread=model.spread(key, frame.state, x, weights))
    if model.has_free_intercept:
        frame = frame._replace(centre=(centre := weighted_mean(columns, weights)))
        columns = jnp.where(present, columns - centre[None], 0)
        columns *= (weights @ columns**2 / weights.sum() > (ROUNDING * jnp.finfo(x.dtype).eps * centre) ** 2)[None]
    costs, first = jnp.ones(columns.shape[1], x.dtype) if frame.spread is None else frame.spread, int(model.intercept)
    ridge = jnp.pad(costs**2, (first, 0), constant_values=1 * model.penalize_intercept)
    return Design(frame, jnp.pad(columns, ((0, 0), (first, 0)), constant_values=1), jnp.pad(costs, (first, 0)), ridge)


class _Problem(NamedTuple):
    """`theta` is flat, with a run of coefficients for each score."""

    columns: Array
    labels: Any
    weights: Array
    costs: Array
    ridge: Array

    def scores(self, theta: Array) -> Array:
        return self.columns @ theta.reshape(-1, self.columns.shape[1]).T

    def smooth(self, loss: RowLoss, theta: Array) -> Array:
        return self.weights @ jax.vmap(loss)(self.scores(theta), self.labels) + self.ridge @ theta**2

    def quadratic_at(self, loss: RowLoss, theta: Array) -> Quadratic:
        """Half the Hessian."""
        curvature = jax.vmap(jax.hessian(loss))(self.scores(theta), self.labels) * (self.weights / 2)[:, None, None]
        scores, (n, q) = curvature.shape[1], self.columns.shape
        if is_wide(n, q):  # a root of each row's curvature turns it into a row of least squares for each score
            values, axes = jnp.linalg.eigh(curvature) if scores > 1 else (curvature[:, 0], jnp.ones_like(curvature))
            roots = axes * jnp.sqrt(jnp.maximum(values, 0))[:, None]
            rows = roots.swapaxes(0, 1)[:, None] * self.columns.T[None, :, :, None]
            return Quadratic(rows.reshape(len(theta), -1), self.ridge)
        blocks = jax.lax.map(lambda own: (self.columns.T * own[None]) @ self.columns, curvature.reshape(n, -1).T)
        return Quadratic(blocks.reshape(scores, scores, q, q).swapaxes(1, 2).reshape(len(theta), -1), self.ridge)


def _minimise(quadratic: Quadratic, b: Array, costs: Array, near: Array) -> tuple[Array, Inverse]:
    """For `l1 = 1`."""
    path = lasso_path(quadratic, b, costs, jnp.ones(1, b.dtype))
    found = path.theta[0], path.inverse
    if not quadratic.is_wide:
        return found
    return only_if(~path.reached[0], lambda: dense_net(quadratic, b, costs, near), found)


def fit_lasso(
    model: LinearModel,
    key: PRNGKeyArray,
    x: Array,
    weights: Array,
    loss: RowLoss,
    labels: Any,
    level: Any,
    is_quadratic: bool = False,
) -> tuple[LinearParams, Info]:
    """`labels` has a first axis over rows, and `level` is a guess at the intercept."""
    check_objective(model, x.shape[1])
    frame, columns, costs, ridge = design_of(model, key, x, weights)
    n_scores, q, eps = max(model.score_shape, default=1), columns.shape[1], jnp.finfo(x.dtype).eps
    l2 = (
        jnp.pad(jnp.broadcast_to(model.l2, q - model.intercept), (int(model.intercept), 0))
        if jnp.ndim(model.l2)
        else model.l2
    )
    problem = _Problem(
        columns, labels, weights, *(jnp.tile(part, n_scores).astype(x.dtype) for part in (model.l1 * costs, l2 * ridge))
    )
    fixed: _Problem = jax.lax.stop_gradient(problem)
    start = jnp.tile(jnp.eye(1, q, dtype=x.dtype)[0] * jax.lax.stop_gradient(level) * model.intercept, n_scores)
    size = fixed.smooth(loss, start)

    def step_at(theta: Array) -> Step:
        quadratic, gradient = fixed.quadratic_at(loss, theta), jax.grad(fixed.smooth, 1)(loss, theta)
        b = quadratic.times(theta[None])[0] - gradient / 2
        best, inverse = unbatched_on_cpu(_minimise, quadratic, b, fixed.costs, theta)
        promised = fixed.costs @ (jnp.abs(theta) - jnp.abs(best)) - gradient @ (best - theta)
        return Step(best - theta, promised, (inverse, quadratic.diagonal))

    if is_quadratic:
        end = End(start + (step := step_at(start)).change, step, jnp.int32(0))
    else:
        end = damped_newton(
            lambda theta: fixed.smooth(loss, theta) + fixed.costs @ jnp.abs(theta), step_at, start, eps**0.75 * size
        )

    # One more step on the same active columns wins back the digits that the Gram matrix lost. It is also the only part
    # that a gradient sees, and gives that of the exact solution.
    inverse, diagonal = end.last.found
    theta, bounds = end.theta, problem.costs / 2
    slope = jax.grad(problem.smooth, 1)(loss, theta) / 2
    # On tied data an active coefficient can be 0 but for rounding. Its sign is then the one that it would grow with.
    signs = jnp.where(diagonal * theta**2 > eps * size, jnp.sign(theta), -jnp.sign(slope))
    theta -= inverse.times(slope + bounds * signs)
    theta = jnp.where((theta * signs < 0) & (bounds > 0), 0, theta)
    missed = violation(theta, -jax.grad(problem.smooth, 1)(loss, theta) / 2, bounds)
    allowed = eps**0.4 * jnp.sqrt(diagonal * size) + 100 * eps * diagonal * jnp.abs(theta)
    status = Status.MAX_STEPS.where(~(missed <= allowed).all() | (end.steps >= MAX_STEPS))
    theta = theta.reshape(n_scores, q).T.reshape(q, *model.score_shape)
    params = LinearParams(theta[1:], theta[0], frame) if model.intercept else LinearParams(theta, None, frame)
    return params, Info(
        Status.DIVERGED.where(~jnp.isfinite(theta).all() | ~jnp.isfinite(diagonal).all(), status), end.steps
    )
