"""Newton's method with a line search, for penalised logistic and softmax likelihoods."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Bool, Float, Int

from jaxsl.base.status import Info, Status
from jaxsl.solvers.whitening import solve_positive, whitener

_FEW_CLASSES = 4
_BLOCK_ENTRIES = 2**18  # the most entries of a temporary array that grows with the rows, classes and columns at once


def contrasts(n_classes: int) -> np.ndarray:
    """`(K - 1, K)`: turns the free scores into one per class.

    Two classes have the scores `(0, s)`. More have scores that sum to zero, as they do at any penalised optimum,
    and orthonormal contrasts leave the penalty as it is.
    """
    return np.array([[0.0, 1.0]]) if n_classes == 2 else scipy.linalg.helmert(n_classes)


class Likelihood(NamedTuple):
    """The weighted negative log-likelihood plus `sum(strength * (theta @ root.T)^2)`.

    `theta` is `(K - 1, q)` and scores are `(K - 1, n)`, which keeps the long axis last.
    """

    design: Float[Array, "n q"]
    labels: Bool[Array, "K n"]
    weights: Float[Array, " n"]
    root: Float[Array, "m q"]
    strength: Float[Array, " m"]

    @property
    def present(self) -> Bool[Array, " K"]:
        return self.labels.astype(self.weights.dtype) @ self.weights > 0

    @property
    def contrasts(self) -> Float[Any, "K-1 K"]:
        return contrasts(len(self.labels)).astype(self.design.dtype)

    def scores(self, theta: Array) -> Array:
        return theta @ self.design.T

    @property
    def pin(self) -> Float[Array, "K-1 K-1"]:
        """The Hessian, for any one column, of a term that holds the parameters of absent classes at 0."""
        absent = ~self.present
        pin = absent.any()[None, None] if len(absent) == 2 else (self.contrasts * absent[None]) @ self.contrasts.T
        return self.weights.sum() * (pin * 1)

    def pull(self, theta: Array) -> Array:
        """The gradient of the penalty and of the pin."""
        return 2 * (theta @ self.root.T * self.strength[None]) @ self.root + self.pin @ theta

    def evaluate(self, theta: Array, scores: Array) -> tuple[Array, Array, Array]:
        """The objective, its gradient, and the curvature of each row in the form that `bend` takes."""
        if len(self.labels) == 2:
            weights = jnp.where(self.present.all(), self.weights, 0)[None]
            margin = jnp.where(self.labels[1:], scores, -scores)
            tail = jnp.exp(-jnp.where(margin > 0, margin, -margin))
            wrong = jnp.where(margin > 0, tail, 1) / (1 + tail)
            losses, curvature = jnp.log1p(tail) + jnp.maximum(-margin, 0), weights * tail / (1 + tail) ** 2
            slopes = weights * jnp.where(self.labels[1:], -wrong, wrong)
        else:
            weights = self.weights[None]
            log_proba = jax.nn.log_softmax(
                jnp.where(self.present[:, None], self.contrasts.T @ scores, -jnp.inf), axis=0
            )
            losses, curvature = -jnp.where(self.labels & (weights > 0), log_proba, 0), jnp.exp(log_proba)
            slopes = self.contrasts @ (weights * (curvature - self.labels))
        pull = self.pull(theta)
        return (weights * losses).sum() + (theta * pull).sum() / 2, slopes @ self.design + pull, curvature

    def gradient(self, theta: Array) -> Array:
        return self.evaluate(theta, self.scores(theta))[1]

    def bend(self, curvature: Array, change: Array) -> Array:
        """Each row's Hessian in its scores, times a change of them."""
        if len(self.labels) == 2:
            return curvature * change
        change = self.contrasts.T @ change
        return self.contrasts @ (self.weights[None] * curvature * (change - (curvature * change).sum(axis=0)[None]))

    def hessian(self, curvature: Array, gram: Callable[[Array], Array] | None = None) -> Array:
        """A square matrix over the flattened `theta`. `gram` maps row weights to the design's Gram matrix."""
        free, (n, q) = len(self.labels) - 1, self.design.shape
        # One Gram matrix per pair of classes is fastest, but needs a weighted copy of the rows for every pair.
        if free >= (_FEW_CLASSES if gram is None else max(_FEW_CLASSES, min(q, 16))):
            return self._hessian_of_many_classes(curvature) + self.penalty_hessian()
        units = jnp.broadcast_to(jnp.eye(free, dtype=curvature.dtype)[:, :, None], (free, free, n))
        row_weights = jax.vmap(lambda unit: self.bend(curvature, unit))(units)
        blocks = jax.vmap(jax.vmap(gram or (lambda w: (self.design.T * w[None]) @ self.design)))(row_weights)
        return blocks.transpose(0, 2, 1, 3).reshape(free * q, -1) + self.penalty_hessian()

    def _hessian_of_many_classes(self, proba: Float[Array, "K n"]) -> Array:
        """The likelihood's Hessian, from a block of rows at a time.

        For classes `k != l` its part is `-sum(w * p_k * p_l * x x')`, and one matrix product gives all of those.
        Probabilities sum to 1, so the part for `k == l` is minus the sum of the others. Found that way, it does not
        cancel to rounding as `p - p^2` does.
        """
        (n_classes, n), q = proba.shape, self.design.shape[1]
        count = -(-n // max(_BLOCK_ENTRIES // (n_classes * q), 256))

        def in_blocks(rows: Array) -> Array:
            return jnp.pad(rows, ((0, -n % count), (0, 0))).reshape(count, -1, rows.shape[1])

        def add(total: Array, block: tuple[Array, Array]) -> tuple[Array, None]:
            rows = (block[0][:, :, None] * block[1][:, None]).reshape(-1, n_classes * q)
            return total + rows.T @ rows, None

        blocks = in_blocks(proba.T * jnp.sqrt(self.weights)[:, None]), in_blocks(self.design)
        pairs = jax.lax.scan(add, jnp.zeros((n_classes * q,) * 2, proba.dtype), blocks)[0]
        same = jnp.eye(n_classes, dtype=bool)[:, None, :, None]
        pairs = jnp.where(same, 0, pairs.reshape(n_classes, q, n_classes, q))
        by_class = jnp.where(same, pairs.sum(axis=2, keepdims=True), -pairs)
        # The matrix is symmetric, so each side takes the contrasts on its first axis, with one transpose between.
        half = (self.contrasts @ by_class.reshape(n_classes, -1)).reshape(-1, n_classes * q)
        return (self.contrasts @ half.T.reshape(n_classes, -1)).reshape(len(half), -1)

    def penalty_hessian(self) -> Array:
        free, q = (jnp.eye(size, dtype=self.design.dtype) for size in (len(self.labels) - 1, self.design.shape[1]))
        return jnp.kron(free, 2 * self.penalty_gram()) + jnp.kron(self.pin, q)

    def penalty_gram(self) -> Float[Array, "q q"]:
        return (self.root.T * self.strength[None]) @ self.root

    def margins(self, scores: Array) -> tuple[Array, Array]:
        """By how much each row's own class beats each other one, and which of those comparisons count."""
        if len(self.labels) == 2:
            return jnp.where(self.labels[1:], scores, -scores), self.weights[None] > 0
        scores = self.contrasts.T @ scores
        own = jnp.where(self.labels, scores, 0).sum(axis=0)
        return own[None] - scores, ~self.labels & self.present[:, None] & (self.weights[None] > 0)

    def separated(self, scores: Array, change: Array) -> Array:
        """Whether every row is on its right side, or a large step moves some further and none back."""
        (margin, counts), gain = self.margins(scores), self.margins(change)[0]
        most = jnp.where(counts, gain, 0).max()
        endless = (most > 0.3) & (~counts | (gain > -0.01 * most) | (margin > 20)).all()
        return endless | (~counts | (margin > 0)).all()

    def far_rows(self, theta: Array) -> Bool[Array, " n"]:
        """Rows that `theta` fits almost perfectly, if the other rows seem to leave some direction undetermined.

        That happens under quasi-complete separation. It also happens when a row lies so far out that, in whitened
        coordinates, all the others shrink to a point. Newton's steps then move that row alone, as if it were
        separated, and `theta` cannot be trusted. Only a fit without these rows can tell the two cases apart.
        """
        margin, counts = self.margins(self.scores(theta))
        beaten, total = counts & (margin > 10), self.weights.sum()
        # With several classes, a far row can hold one rival close and still hide the others' slopes.
        high_leverage = self.weights * (self.design**2).sum(axis=1) > total / 4
        far = beaten.any(axis=0) & ((beaten == counts).all(axis=0) | high_leverage)
        gram = (self.design.T * jnp.where(far, 0, self.weights)[None]) @ self.design + self.penalty_gram()
        sizes = jnp.maximum(jnp.diagonal(gram), total)
        determined = (sizes * (whitener(gram) ** 2).sum(axis=1)).max() <= jnp.finfo(gram.dtype).eps ** -0.5
        return far & ~determined

    def all_correct(self, theta: Array) -> Bool[Array, ""]:
        """Whether every row is on its own side, which proves that the classes are separated."""
        margin, counts = self.margins(self.scores(theta))
        return (~counts | (margin > 0)).all()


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


def by_conjugate_gradients(inverse: Array, iterations: int) -> Direction:
    """For a Hessian near one whose `inverse` is known. On shared rows it needs only large matrix products."""

    def direction(problem: Likelihood, curvature: Array, gradient: Array) -> Array:
        def ratio(a: Array, b: Array) -> Array:
            return jnp.where(b > 0, a / b, 0)

        def step(_: int, state: tuple[Array, ...]) -> tuple[Array, ...]:
            solution, residual, search, previous = state
            guess = (residual.reshape(-1) @ inverse).reshape(residual.shape)
            size = (residual * guess).sum()
            search = guess + ratio(size, previous) * search
            bent = problem.bend(curvature, problem.scores(search)) @ problem.design + problem.pull(search)
            length = ratio(size, (search * bent).sum())
            return solution + length * search, residual - length * bent, search, size

        zeros = jnp.zeros_like(gradient)
        return jax.lax.fori_loop(0, iterations, step, (zeros, gradient, zeros, zeros.sum()))[0]

    return direction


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
    """`newton` from 0, differentiated implicitly: the gradient stays 0 as the data or the penalty move."""
    start = jnp.zeros((len(problem.labels) - 1, problem.design.shape[1]), problem.design.dtype)

    def solve(_: Callable, start: Array) -> tuple[Array, Array]:
        theta, info = newton(problem, start, by_cholesky(), can_separate)
        return theta, jnp.array([info.status, info.steps], theta.dtype)

    def solve_linear(hessian_times: Callable, right: Array) -> Array:
        # Each column of the Hessian takes a score for every row and class, so only some are found at a time.
        units = jnp.eye(right.size, dtype=right.dtype).reshape(-1, *right.shape)
        at_once = min(max(_BLOCK_ENTRIES // problem.labels.size, 1), right.size)
        hessian = jax.lax.map(hessian_times, units, batch_size=at_once).reshape(right.size, -1)
        return solve_positive(hessian, right.reshape(-1)).reshape(right.shape)

    theta, report = jax.lax.custom_root(problem.gradient, start, solve, solve_linear, has_aux=True)
    return theta, Info(*report.astype(jnp.int32))
