"""Logistic and Poisson regression for a grid over `l2`, by Newton's method without a Hessian.

Forming a Hessian takes `n p^2` for each step and penalty. Conjugate gradients find the step from products with the
design instead, which take `n p`, and one matrix product serves all the penalties.

The cells must have no `solver`, and one number as `l2`. A training set is declined if the iterations do not converge
within their budget, as on strongly correlated columns, or if neither its rows nor the penalty pin every direction down.
"""

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxsl.base.classifier import class_count, membership
from jaxsl.base.fitter import Fits, Fitter, Survey, fast_path
from jaxsl.base.probabilities import log_probabilities
from jaxsl.base.status import Status
from jaxsl.base.training_sets import TrainingSets
from jaxsl.data.arrays import TrainingSet, error_of
from jaxsl.learners.linear.lasso import design_of
from jaxsl.learners.linear.model import LinearModel
from jaxsl.learners.linear.poisson import PoissonRegression
from jaxsl.runtime.devices import in_turn_on_cpu
from jaxsl.runtime.effort import only_if
from jaxsl.runtime.precision import condition_limit
from jaxsl.runtime.pytrees import replace
from jaxsl.solvers.likelihood import CountLikelihood, Likelihood
from jaxsl.solvers.newton import by_products, newton
from jaxsl.solvers.whitening import whitener

_MOST_STEPS = 25
_FLAT = 10  # a row this far on its own side, in log-odds or in log-mean, has almost no curvature left


class Products(Fitter):
    model: LinearModel
    l2: Float[Any, " cells"]
    x_test: Float[Any, "points d"]
    loss: Callable[[Array, Array], Array]

    @abc.abstractmethod
    def problem(self, design: Array, y: Array, weights: Array, strength: Array) -> tuple[Likelihood, Array]:
        """The objective, and the `theta` to start from."""

    @abc.abstractmethod
    def output(self, problem: Likelihood, scores: Array) -> Array:
        """As the model's `apply` gives it."""

    @abc.abstractmethod
    def flat_rows(self, problem: Likelihood, scores: Array) -> Bool[Array, " n"]: ...

    def __call__(self, sets: TrainingSets) -> Fits:
        return in_turn_on_cpu(self._fit_one, sets.keys, sets.arrays())

    def _fit_one(self, key: PRNGKeyArray, data: TrainingSet) -> Fits:
        x, y, weights = data
        frame, columns, _, ridge = design_of(self.model, jax.random.split(key)[0], x, weights)
        squares = weights @ columns**2 / weights.sum()
        scale = jnp.where(squares > 0, jax.lax.rsqrt(squares), 1)
        design, ridge = columns * scale[None], ridge * scale**2
        test_columns, first = self.model.columns(frame, self.x_test), int(self.model.intercept)
        direction = by_products(design.astype(jnp.float32), most_iterations=20 + len(scale) // 4)

        def fit_cell(l2: Array) -> tuple[Array, ...]:
            problem, start = self.problem(design, y, weights, l2 * ridge)
            theta, info = newton(problem, start, direction, can_separate=None, max_steps=_MOST_STEPS, tol=1e-14)
            scores, theta = problem.scores(theta), theta * scale[None]
            predictions = self.output(problem, theta[:, first:] @ test_columns.T + first * theta[:, :1])
            error = error_of(self.loss, self.output(problem, scores), y, weights)
            return predictions, error, jnp.asarray(info.status), self.flat_rows(problem, scores)

        predictions, train_error, status, flat = jax.vmap(fit_cell)(self.l2)
        converged = (status == Status.CONVERGED.code).all() & ((y >= 0) | (weights == 0)).all()  # no count is below 0
        is_pinned = _is_pinned(design, weights, flat.any(axis=0), self.l2.min() * ridge, self.model.has_free_intercept)
        return Fits(predictions, train_error, status, converged & is_pinned)


def _is_pinned(design: Array, weights: Array, flat: Array, strength: Array, free_intercept: bool) -> Array:
    """Whether the objective curves in every direction. In a flat one, iterations could stop far from the minimum."""
    total, limit = weights.sum(), condition_limit(float)

    def by_rows() -> Array:
        gram = (design.T * jnp.where(flat, 0, weights)[None]) @ design + jnp.diag(strength)
        return total * (whitener(gram) ** 2).sum() <= limit

    by_penalty = (total / strength[int(free_intercept) :]).sum() <= limit
    return only_if(~by_penalty, by_rows, by_penalty)


class LogisticProducts(Products):
    name = "logistic_products"

    def problem(self, design: Array, y: Array, weights: Array, strength: Array) -> tuple[Likelihood, Array]:
        labels = membership(y, class_count(self.model)).T
        return Likelihood(design, labels, weights, None, strength), jnp.zeros((len(labels) - 1, len(strength)))

    def output(self, problem: Likelihood, scores: Array) -> Array:
        return log_probabilities(scores.T @ problem.contrasts)

    def flat_rows(self, problem: Likelihood, scores: Array) -> Bool[Array, " n"]:
        margins, counts = problem.margins(scores)
        return (counts & (margins > _FLAT)).any(axis=0)


class PoissonProducts(Products):
    name = "poisson_products"

    def problem(self, design: Array, y: Array, weights: Array, strength: Array) -> tuple[Likelihood, Array]:
        # Dividing the objective by the mean count gives a typical row a curvature of 1, as the tolerances assume.
        mean = weights @ (y := jnp.where(weights > 0, y, 0)) / weights.sum()
        start = jnp.eye(1, len(strength)) * jnp.log(mean) * self.model.intercept
        return CountLikelihood(design, y[None], weights / mean, None, strength / mean), start

    def output(self, problem: Likelihood, scores: Array) -> Array:
        return jnp.exp(scores[0])

    def flat_rows(self, problem: Likelihood, scores: Array) -> Bool[Array, " n"]:
        return scores[0] < jnp.log(problem.labels.mean()) - _FLAT


def product_fitters(kind: type[Products], models: Sequence[LinearModel], survey: Survey) -> Iterator[Fitter]:
    model = models[0]
    if model.solver is not None or model.is_lasso or np.ndim(model.l2):
        return
    l2, q = np.array([one.l2 for one in models], float), model.n_coefficients(survey.x.shape[1])
    if q > 0 and (l2.min() > 0 or (q < survey.n_train and not model.n_padding_columns)):
        yield kind(replace(model, l2=0.0), l2, survey.x_test, survey.loss)


@fast_path(PoissonRegression, sweeps=("l2",))
def poisson_fitters(models: Sequence[LinearModel], survey: Survey) -> Iterator[Fitter]:
    return product_fitters(PoissonProducts, models, survey)
