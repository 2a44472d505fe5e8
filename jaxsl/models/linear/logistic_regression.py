"""Logistic regression, for two classes or many."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxsl.core.trees import cast
from jaxsl.models.base import Setting, Shortcut, training_arrays
from jaxsl.models.classifier import Classifier, membership, of_class
from jaxsl.models.linear.base import LinearModel, LinearParams
from jaxsl.models.linear.logistic_shortcuts import logistic_shortcuts
from jaxsl.models.probabilities import log_probabilities
from jaxsl.solvers.least_squares import orthonormaliser
from jaxsl.solvers.newton import Likelihood, contrasts, differentiable_newton
from jaxsl.solvers.status import Info, Status
from jaxsl.solvers.whitening import whitener


class LogisticRegression(LinearModel, Classifier):
    """Minimises `sum(w * negative log-likelihood) + l2 * ||coef||^2`, so `l2` is scikit-learn's `1 / (2 C)`.

    The arguments are those of `LinearRegression`, and `solver=None` is Newton's method with a line search.
    Two classes have one row of coefficients, for the log-odds of the second. More have one penalised row each,
    and intercepts that sum to zero.

    >>> import jaxsl as sl
    >>> fit = sl.fit(sl.LogisticRegression(), [0, 0, 0, 1, 1, 1], ["no", "no", "yes", "no", "yes", "yes"])
    >>> fit.predict_proba([1]).round(4), fit.predict([1])
    (array([[0.3333, 0.6667]]), array(['yes'], dtype='<U3'))
    """

    n_classes: int | None = eqx.field(default=None, static=True, kw_only=True, repr=False)

    @property
    def score_shape(self) -> tuple[int, ...]:
        return () if self.n_classes in (None, 2) else (self.classes_count,)

    def train(
        self, key: PRNGKeyArray, x: Float[Array, "n d"], y: Array, weights: Float[Array, " n"] | None = None
    ) -> tuple[LinearParams, Info]:
        x, y, weights = training_arrays(x, y, weights)
        model = self.counting_classes(y)
        labels = membership(y, model.classes_count).T
        present = (labels & (weights[None] > 0)).any(axis=1)
        unpenalised = jnp.all(jnp.asarray(self.l2) == 0)
        if self.solver is None:
            params, info = model._newton(key, x, labels, weights, unpenalised)
        else:
            params, info = model.descend(key, x, y, weights)
            if params.level is not None and model.score_shape:
                params = params._replace(level=params.level - params.level.mean())
            output = model.apply(params, x)
            beaten = (output < of_class(output, y)[:, None]) | labels.T | (weights[:, None] == 0)
            info = info._replace(status=Status.SEPARATED.where(unpenalised & beaten.all(), info.status))
        mask = jnp.where(present, 0, -jnp.inf).astype(params.slope.dtype)
        return params._replace(mask=mask), info._replace(status=Status.MISSING_CLASS.where(~present.all(), info.status))

    def _newton(
        self, key: PRNGKeyArray, x: Array, labels: Array, weights: Array, unpenalised: Array
    ) -> tuple[LinearParams, Info]:
        """Newton's method runs on orthonormal columns, which settle the conditioning and the rank beforehand."""
        frame = self.frame(jax.random.split(key)[0], x, weights)
        columns = jnp.where(weights[:, None] > 0, self.columns(frame, x), 0)
        p, first = columns.shape[1], 0 if self.intercept else 1
        design = jnp.pad(columns, ((0, 0), (1, 0)), constant_values=1)[:, first:]
        coordinates = jax.tree.map(lambda m: m[first:, first:], self.coordinates_with_level(frame, p, x.dtype))
        to_user = coordinates.to_user
        l2 = jnp.asarray(self.l2, x.dtype)
        strength = jnp.concatenate([(l2.sum() * self.penalize_intercept)[None], jnp.broadcast_to(l2, p)])[first:]
        blur = jnp.pad(self.blur(frame, p, x.dtype), (1, 0))[first:]
        if l2.ndim:  # all positive, so rank is no concern
            mix = whitener((design.T * weights[None]) @ design + (to_user.T * strength[None]) @ to_user)
            live = jnp.ones(len(mix), dtype=bool)
        elif self.intercept and not self.penalize_intercept:  # centred columns are orthogonal to the constant
            mix, live = orthonormaliser(columns, weights, self.coordinates(frame, p, x.dtype), blur[1:])
            mix = jnp.pad(mix, ((1, 0), (1, 0))).at[0, 0].set(jax.lax.rsqrt(weights.sum()))
            live = jnp.pad(live, (1, 0), constant_values=True)
        else:
            mix, live = orthonormaliser(design, weights, coordinates, blur)
        mix = mix * jnp.sqrt(weights.sum())

        # Directions past the rank are columns of zeros; a penalty of their own keeps them at 0.
        root = jnp.concatenate([to_user @ mix, jnp.diag(~live)])
        strength = jnp.concatenate([strength, jnp.full(len(live), weights.sum())])
        problem = cast(Likelihood(design @ mix, labels, weights, root, strength), self.dtype or x.dtype)
        theta, info = differentiable_newton(problem, unpenalised)
        theta = (mix @ theta.T).astype(theta.dtype)
        theta = theta @ contrasts(len(labels)).astype(theta.dtype) if self.score_shape else theta[:, 0]
        status = Status.RANK_DEFICIENT.where(unpenalised & (live.sum() < len(mix)), info.status)
        return LinearParams(theta[1 - first :], theta[0] if self.intercept else None, frame), info._replace(
            status=status
        )

    def discriminants(self, params: LinearParams, x: Float[Array, "n d"]) -> Float[Array, "n K"]:
        scores = self.scores(params, x)
        scores = scores if scores.ndim == 2 else jnp.stack([jnp.zeros_like(scores), scores], axis=1)
        return scores if params.mask is None else scores + params.mask[None]

    def apply(self, params: LinearParams, x: Float[Array, "n d"]) -> Float[Array, "n K"]:
        return log_probabilities(self.discriminants(params, x))

    def information(self, params: LinearParams, x: Array, y: Array, weights: Array) -> Float[Array, " n"]:
        return weights * jnp.exp(self.apply(params, x).sum(axis=1))

    def shortcuts(self, cells: Sequence[Any], setting: Setting) -> list[Shortcut]:
        if self.solver is not None:
            return super().shortcuts(cells, setting)
        return logistic_shortcuts(cells, self.classes_count, setting)
