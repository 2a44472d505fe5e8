"""Poisson regression, for counts."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln, xlogy
from jaxtyping import Array, Float, Num, PRNGKeyArray

from jaxsl.base.model import TrainingFacts
from jaxsl.base.status import Info, Status
from jaxsl.base.tags import Tags
from jaxsl.data.arrays import training_arrays, weighted_mean
from jaxsl.data.checks import check_nonnegative_y
from jaxsl.learners.linear.lasso import fit_lasso
from jaxsl.learners.linear.model import LinearModel, LinearParams
from jaxsl.learners.linear.own_objective import check_objective
from jaxsl.learners.linear.whitened import Whitened, whitened
from jaxsl.runtime.pytrees import is_traced
from jaxsl.solvers.damped_newton import MAX_STEPS, Step, damped_newton
from jaxsl.solvers.whitening import solve_positive


class PoissonRegression(LinearModel):
    """Predicts a mean `m` whose logarithm is linear. Minimises `sum(w * (m - y log m))` plus the penalties.

    The arguments are those of `LinearRegression`, and `solver=None` is Newton's method. `y` need not be whole, but
    cannot be negative. Its fits and studies are scored by the Poisson deviance, unless another loss is named.

    >>> import jaxsl as sl
    >>> sl.fit(sl.PoissonRegression(), [0, 0, 1, 1], [1, 3, 5, 7]).predict([0, 1, 2]).round(9).tolist()
    [2.0, 6.0, 18.0]
    """

    def __jaxsl_tags__(self) -> Tags:
        tags = super().__jaxsl_tags__()
        return tags.but(default_loss="poisson")

    def check_training_set(self, facts: TrainingFacts) -> None:
        check_nonnegative_y(facts.y, self.name)

    def train(
        self, key: PRNGKeyArray, x: Num[Array, "n *d"], y: Array, weights: Float[Array, " n"] | None = None
    ) -> tuple[LinearParams, Info]:
        x, y, weights = training_arrays(x, y, weights)
        y = jnp.where(weights > 0, y, 0).astype(x.dtype)
        if not is_traced(y):
            check_nonnegative_y(y, self.name)
        if self.solver is not None:
            params, info = self.descend(key, x, y, weights)
            info = self._checked_for_separation(info, key, x, y, weights)
        elif self.is_lasso:
            params, info = fit_lasso(
                self, jax.random.split(key)[0], x, weights, _half_deviance, y, _log_mean(y, weights)
            )
        else:
            params, info = self._by_newton(jax.random.split(key)[0], x, y, weights)
        status = Status.SEPARATED.where(self.has_free_intercept & ~y.any(), info.status)
        return params, info._replace(status=Status.DIVERGED.where((y < 0).any(), status))

    def _by_newton(self, key: PRNGKeyArray, x: Array, y: Array, weights: Array) -> tuple[LinearParams, Info]:
        check_objective(self, x.shape[1])
        frame, eps = self.frame(key, x, weights), jnp.finfo(x.dtype).eps
        problem = whitened(self, frame, x, weights), y, weights
        fixed = own, counts, own_weights = jax.lax.stop_gradient(problem)

        def step_at(theta: Array, problem: Any = fixed) -> Step:
            curvature = own_weights * jnp.exp(own.design @ theta)
            hessian = (own.design.T * curvature[None]) @ own.design + 2 * (own.root.T * own.strength[None]) @ own.root
            gradient = jax.grad(_objective)(theta, *problem)
            change = -solve_positive(hessian + jnp.diag(4 * len(theta) * eps * jnp.diagonal(hessian)), gradient)
            return Step(change, -gradient @ change)

        log_mean = _log_mean(counts, own_weights)
        start = log_mean * own_weights @ own.design / own_weights.sum()
        end = damped_newton(
            lambda theta: _objective(theta, *fixed), step_at, start, eps**0.75 * own_weights.sum() * jnp.exp(log_mean)
        )
        # A gradient sees only one more step, which gives that of the exact solution.
        change = step_at(end.theta, problem).change
        theta = problem[0].mix @ (end.theta + change)
        # Where the gain has vanished but the means still fall, some rows of count 0 can be fitted exactly.
        status = Status.SEPARATED.where(jnp.where(weights > 0, jnp.abs(own.design @ change), 0).max() > 0.1)
        status = jnp.where(end.steps >= MAX_STEPS, Status.MAX_STEPS.code, status)
        status = Status.RANK_DEFICIENT.where(jnp.all(jnp.asarray(self.l2) == 0) & own.lacks_rank(self), status)
        params = LinearParams(theta[1:], theta[0], frame) if self.intercept else LinearParams(theta, None, frame)
        return params, Info(Status.DIVERGED.where(~jnp.isfinite(theta).all(), status), end.steps)

    def apply(self, params: LinearParams, x: Num[Array, "n *d"]) -> Float[Array, " n"]:
        return jnp.exp(self.scores(params, x))

    def loss(self, output: Float[Array, " n"], y: Array) -> Float[Array, " n"]:
        """`m - y log m`, less its least value, which makes it half the deviance."""
        y = y.reshape(output.shape)
        return output - y + xlogy(y, y) - xlogy(y, output)

    def information(self, params: LinearParams, x: Array, y: Array, weights: Array) -> Float[Array, " n"]:
        return jnp.where(weights > 0, weights * self.apply(params, x), 0)

    def _describe_coefficients(self, params: LinearParams, *data: Array) -> dict[str, Any]:
        x, y, weights = data
        scores = self.scores(params, x)
        log_likelihood = jnp.where(weights > 0, weights * (y * scores - jnp.exp(scores) - gammaln(y + 1.0)), 0).sum()
        return super()._describe_coefficients(params, *data) | {"log_likelihood": log_likelihood}


def _half_deviance(score: Array, y: Array) -> Array:
    return (jnp.exp(score) - y + y * (jnp.log(jnp.where(y > 0, y, 1)) - score)).sum()


def _objective(theta: Array, columns: Whitened, y: Array, weights: Array) -> Array:
    scores = jnp.where(weights > 0, columns.design @ theta, 0)
    return weights @ jax.vmap(_half_deviance)(scores, y) + columns.strength @ (columns.root @ theta) ** 2


def _log_mean(y: Array, weights: Array) -> Array:
    return jnp.log(jnp.where(y.any(), weighted_mean(y, weights), 1))
