"""Newton's method with a line search, for a penalised likelihood, and three ways to find its steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxsl.base.status import Info, Status
from jaxsl.runtime.effort import at_most
from jaxsl.solvers.likelihood import BLOCK_ENTRIES, Likelihood
from jaxsl.solvers.whitening import solve_positive, whitener

_MOST_FACTORISED = 500  # coefficients of a softmax. The Hessian grows with the square of the classes

Direction = Callable[[Likelihood, Array, Array], Array]
"""From the problem, the rows' curvature and the gradient to the inverse Hessian times the gradient."""


def by_cholesky(gram: Callable[[Array], Array] | None = None) -> Direction:
    def direction(problem: Likelihood, curvature: Array, gradient: Array) -> Array:
        hessian = problem.hessian(curvature, gram)
        # Under separation the curvature of some directions underflows, or for a softmax cancels to rounding.
        # Damping at that level keeps them solvable.
        eps = jnp.finfo(hessian.dtype).eps
        floor = eps**2 if len(problem.labels) == 2 else 4 * eps
        damping = 4 * len(hessian) * eps * jnp.diagonal(hessian) + floor * problem.weights.sum()
        return solve_positive(hessian + jnp.diag(damping), gradient.reshape(-1)).reshape(gradient.shape)

    return direction


def by_nearby_hessian(inverse: Array, iterations: int) -> Direction:
    """For a Hessian near one whose `inverse` is known. On shared rows it needs only large matrix products."""

    def direction(problem: Likelihood, curvature: Array, gradient: Array) -> Array:
        return _conjugate_gradients(
            lambda change: problem.hessian_times(curvature, change, problem.design),
            lambda residual: (residual.reshape(-1) @ inverse).reshape(residual.shape),
            gradient,
            iterations,
        )

    return direction


def by_products(design: Array, most_iterations: int) -> Direction:
    """Never forms a Hessian. The columns must have a mean square of 1 or 0.

    A step need not be exact, since the next gradient is. So `design` may be the problem's in float32, and the
    iterations stop early while the minimum is far.
    """

    def direction(problem: Likelihood, curvature: Array, gradient: Array) -> Array:
        # The Hessian as it would be with uncorrelated columns, and with every row's curvature the mean.
        summed, eps = problem.summed_curvature(curvature), jnp.finfo(gradient.dtype).eps
        values, axes = jnp.linalg.eigh(summed) if len(summed) > 1 else (summed[0], jnp.ones_like(summed))
        values = jnp.abs(values) + eps * problem.weights.sum()
        if problem.root is None:
            turn, sizes = None, values[:, None] + 2 * problem.strength[None]
        else:
            turn, rest = _axes_of_penalty(2 * problem.penalty_gram(), values.mean())
            sizes = values[:, None] / values.mean() * rest[None] + (1 - rest)[None]

        def guess(residual: Array) -> Array:
            along = axes.T @ residual
            return axes @ (along / sizes if turn is None else (along @ turn / sizes) @ turn.T)

        share = jnp.clip(jnp.sqrt((gradient * guess(gradient)).sum()) / 10, 1e-6, 1e-2)
        return _conjugate_gradients(
            lambda change: problem.hessian_times(curvature, change, design), guess, gradient, most_iterations, share
        )

    return direction


def _axes_of_penalty(penalty: Array, curvature: Array) -> tuple[Array, Array]:
    """Axes in which `curvature * I + penalty` is the identity and both terms are diagonal, and the first's diagonal.

    The penalty's own eigenvectors would be lost to rounding, as its entries can differ by many powers of ten.
    """
    damping = 4 * len(penalty) * jnp.finfo(penalty.dtype).eps * jnp.diagonal(penalty)
    v = whitener(penalty + jnp.diag(curvature + damping))
    shares, axes = jnp.linalg.eigh(curvature * v.T @ v)
    return v @ axes, jnp.clip(shares, 0, 1)


def _conjugate_gradients(
    times: Callable[[Array], Array], guess: Callable[[Array], Array], right: Array, iterations: int, share: Any = None
) -> Array:
    """Solves `times(x) = right`, where `guess` does so roughly.

    It stops early once only this `share` of the squared residual remains.
    """

    def ratio(a: Array, b: Array) -> Array:
        return jnp.where(b > 0, a / b, 0)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        solution, residual, search, size, count = state
        length = ratio(size, (search * (bent := times(search))).sum())
        residual -= length * bent
        new_size = (residual * (guessed := guess(residual))).sum()
        return solution + length * search, residual, guessed + ratio(new_size, size) * search, new_size, count + 1

    first = guess(right)
    start = jnp.zeros_like(right), right, first, (size := (right * first).sum()), jnp.int32(0)
    if share is None:
        return jax.lax.fori_loop(0, iterations, lambda _, state: step(state), start)[0]
    with at_most(10):
        return jax.lax.while_loop(lambda state: (state[3] > share * size) & (state[4] < iterations), step, start)[0]


class _Iterate(NamedTuple):
    theta: Array
    step: Array
    """The next point to try is `theta - step`."""
    value: Array
    decrement: Array
    steps: Int[Array, ""]
    status: Int[Array, ""]


def _negligible(problem: Likelihood, tol: float) -> Array:
    weights, dtype = problem.weights, problem.design.dtype
    return weights.sum() * jnp.maximum(tol / (weights > 0).sum().astype(dtype), jnp.finfo(dtype).eps ** 1.25)


def newton(
    problem: Likelihood,
    start: Array,
    direction: Direction,
    can_separate: Array | bool | None,
    max_steps: int = 100,
    tol: float = 1e-10,
) -> tuple[Array, Info]:
    """Minimise from `start`, for a design of full rank.

    It stops when a step promises a gain below `tol` rows' worth of log-likelihood and moves no score by 0.001, and
    then takes that step too. Where the gain vanishes but the scores run on, the classes are separated.
    With `can_separate=None`, the design must be whitened; the steps' effect on each row is then not looked at.
    """
    eps, weights, negligible = jnp.finfo(start.dtype).eps, problem.weights, _negligible(problem, tol)

    def iterate(state: _Iterate) -> _Iterate:
        # Halving a failed step is a turn of this loop, not a loop within it: under vmap, an inner loop would
        # run to its slowest member at every step.
        theta = state.theta - state.step
        scores = problem.scores(theta)
        value, gradient, curvature = problem.evaluate(theta, scores)
        step = direction(problem, curvature, gradient)
        promised = jnp.abs(decrement := (gradient * step).sum())
        if can_separate is None:  # judge what will be left after this step by how fast the last one gained
            left = promised * jnp.where(promised < state.decrement, promised / state.decrement, 1)
            status = Status.MAX_STEPS.where(~((left <= negligible) & (jnp.abs(step).max() < 1e-3)))
        else:
            change = -problem.scores(step)
            moves = jnp.where(weights[None] > 0, jnp.abs(change) / (1 + jnp.abs(scores) / 30), 0).max()
            status = Status.MAX_STEPS.where(~((promised <= negligible) & (moves < max(1e-3, 10 * eps**0.5))))
            separated = (promised <= negligible) & can_separate & problem.separated(scores, change)
            status = Status.SEPARATED.where(separated, status)
        status = Status.DIVERGED.where(~jnp.isfinite(decrement), status)
        accepted = _Iterate(theta, step, value, decrement, state.steps + 1, status)
        halved = state._replace(step=state.step / 2, decrement=state.decrement / 2, steps=state.steps + 1)
        enough = value <= state.value - 1e-4 * state.decrement + 64 * eps * (
            jnp.abs(state.value) + weights.sum() * eps**0.25
        )
        return jax.tree.map(lambda a, b: jnp.where(enough | (state.steps == 0), a, b), accepted, halved)

    def running(state: _Iterate) -> Array:
        return (state.status == Status.MAX_STEPS.code) & (state.steps < max_steps)

    zero = jnp.zeros((), start.dtype)
    end = jax.lax.while_loop(
        running, iterate, _Iterate(start, jnp.zeros_like(start), zero, zero, jnp.int32(0), Status.MAX_STEPS.where(True))
    )
    theta = jnp.where(end.status == Status.CONVERGED.code, end.theta - end.step, end.theta)
    return theta, Info(Status.MISSING_CLASS.where(~problem.present.all(), end.status), end.steps)


def chord(problem: Likelihood, start: Array, inverse: Array, max_steps: int, tol: float) -> tuple[Array, Array]:
    """Newton's steps with one fixed inverse Hessian, each a single pass over the rows; and whether they converged.

    Where the true Hessian is near, every step shrinks the promised gain by a like factor, which tells what is left.
    The design must be whitened.
    """
    negligible, reach = _negligible(problem, tol), jnp.linalg.norm(problem.design, axis=1).max()

    def step(theta: Array) -> tuple[Array, Array]:
        gradient = problem.gradient(theta).reshape(-1)
        change = gradient @ inverse
        return theta - change.reshape(theta.shape), gradient @ change

    def iterate(state: tuple[Array, ...]) -> tuple[Array, ...]:
        (theta, promised), before = step(state[0]), state[1]
        gained = (promised <= negligible) | ((4 * promised < before) & (promised**2 <= negligible * before))
        return theta, promised, gained & (reach * jnp.linalg.norm(theta - state[0]) < 0.01), state[3] + 1

    # The first step is outside the loop, so that training sets with one start share its scores.
    first = *step(start), jnp.array(False), jnp.int32(1)
    theta, _, settled, _ = jax.lax.while_loop(lambda state: ~state[2] & (state[3] < max_steps), iterate, first)
    # A row whose score has gone far may be separated, with a gradient that has only underflowed.
    return theta, settled & problem.present.all() & (reach * jnp.linalg.norm(theta - start) < 10)


def differentiable_newton(problem: Likelihood, can_separate: Array) -> tuple[Array, Info]:
    """`newton` from 0 on a whitened design, differentiated implicitly: the gradient stays 0 as the problem moves."""
    start = jnp.zeros((len(problem.labels) - 1, problem.design.shape[1]), problem.design.dtype)
    is_large = len(start) >= 4 and start.size > _MOST_FACTORISED

    def solve(_: Callable, start: Array) -> tuple[Array, Array]:
        direction = by_products(problem.design, most_iterations=500) if is_large else by_cholesky()
        theta, info = newton(problem, start, direction, can_separate)
        return theta, jnp.array([info.status, info.steps], theta.dtype)

    def solve_linear(hessian_times: Callable, right: Array) -> Array:
        if is_large:
            sizes = problem.weights.sum() + 2 * jnp.diagonal(jax.lax.stop_gradient(problem).penalty_gram())
            tol = jnp.finfo(right.dtype).eps.item() ** 0.75
            return jax.scipy.sparse.linalg.cg(hessian_times, right, tol=tol, M=lambda r: r / sizes[None])[0]
        # Each column of the Hessian takes a score for every row and class, so only some are found at a time.
        units = jnp.eye(right.size, dtype=right.dtype).reshape(-1, *right.shape)
        at_once = min(max(BLOCK_ENTRIES // problem.labels.size, 1), right.size)
        hessian = jax.lax.map(hessian_times, units, batch_size=at_once).reshape(right.size, -1)
        return solve_positive(hessian, right.reshape(-1)).reshape(right.shape)

    theta, report = jax.lax.custom_root(problem.gradient, start, solve, solve_linear, has_aux=True)
    return theta, Info(*report.astype(jnp.int32))
