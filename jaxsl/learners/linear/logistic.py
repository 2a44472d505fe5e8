"""Logistic regression, for two classes or many."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Num, PRNGKeyArray

from jaxsl.base.classifier import Classifier, class_count, membership, of_class
from jaxsl.base.probabilities import log_probabilities
from jaxsl.base.status import Info, Status
from jaxsl.data.arrays import training_arrays
from jaxsl.learners.linear.lasso import fit_lasso
from jaxsl.learners.linear.logistic_newton import fit_by_newton
from jaxsl.learners.linear.model import LinearModel, LinearParams
from jaxsl.learners.linear.own_objective import check_objective


class LogisticRegression(LinearModel, Classifier):
    """Minimises `sum(w * negative log-likelihood) + l2 * ||coef||^2`, so `l2` is scikit-learn's `1 / (2 C)`.

    The arguments are those of `LinearRegression`, and `solver=None` is Newton's method with a line search.
    Two classes have one row of coefficients, for the log-odds of the second. More have one penalised row each,
    and intercepts that sum to zero. With `l1` alone, scikit-learn's `C` is `1 / l1`.

    >>> import jaxsl as sl
    >>> fit = sl.fit(sl.LogisticRegression(), [0, 0, 0, 1, 1, 1], ["no", "no", "yes", "no", "yes", "yes"])
    >>> fit.predict_proba([1]).round(4), fit.predict([1])
    (array([[0.3333, 0.6667]]), array(['yes'], dtype='<U3'))
    """

    n_classes: int | None = eqx.field(default=None, static=True, kw_only=True, repr=False)

    @property
    def score_shape(self) -> tuple[int, ...]:
        return () if self.n_classes in (None, 2) else (class_count(self),)

    def train(
        self, key: PRNGKeyArray, x: Num[Array, "n *d"], y: Array, weights: Float[Array, " n"] | None = None
    ) -> tuple[LinearParams, Info]:
        x, y, weights = training_arrays(x, y, weights)
        model = self.counting_classes(y)
        labels = membership(y, class_count(model)).T
        present = (labels & (weights[None] > 0)).any(axis=1)
        unpenalised = jnp.all(jnp.asarray(self.l2) == 0)
        if self.is_lasso:
            rows = labels.T & (weights > 0)[:, None], jnp.broadcast_to(present, labels.T.shape)
            params, info = fit_lasso(model, jax.random.split(key)[0], x, weights, _log_loss, rows, level=0.0)
            if params.level is not None and model.score_shape and not self.penalize_intercept:
                params = params._replace(level=params.level - params.level.mean())
        elif self.solver is None:
            check_objective(model, x.shape[1])
            params, info = fit_by_newton(model, jax.random.split(key)[0], x, labels, weights)
        else:
            params, info = model.descend(key, x, y, weights)
            if params.level is not None and model.score_shape:
                params = params._replace(level=params.level - params.level.mean())
            output = model.apply(params, x)
            beaten = (output < of_class(output, y)[:, None]) | labels.T | (weights[:, None] == 0)
            info = info._replace(status=Status.SEPARATED.where(unpenalised & beaten.all(), info.status))
            info = model._checked_for_separation(info, key, x, y, weights)
        mask = jnp.where(present, 0, -jnp.inf).astype(params.slope.dtype)
        return params._replace(mask=mask), info._replace(status=Status.MISSING_CLASS.where(~present.all(), info.status))

    def discriminants(self, params: LinearParams, x: Float[Array, "n d"]) -> Float[Array, "n K"]:
        scores = self.scores(params, x)
        scores = scores if scores.ndim == 2 else jnp.stack([jnp.zeros_like(scores), scores], axis=1)
        return scores if params.mask is None else scores + params.mask[None]

    def apply(self, params: LinearParams, x: Num[Array, "n *d"]) -> Float[Array, "n K"]:
        return log_probabilities(self.discriminants(params, x))

    def information(self, params: LinearParams, x: Array, y: Array, weights: Array) -> Float[Array, " n"]:
        return weights * jnp.exp(self.apply(params, x).sum(axis=1))


def _log_loss(scores: Array, row: tuple[Array, Array]) -> Array:
    """Of one row, given its flags for its own class and for the classes that are present."""
    own, present = row
    scores = jnp.pad(scores, (len(own) - len(scores), 0))
    return -jnp.where(own, jax.nn.log_softmax(jnp.where(present, scores, -jnp.inf)), 0).sum()
