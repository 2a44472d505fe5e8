"""Quadratic and linear discriminant analysis, and the nearest-mean rule."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsl.base.probabilities import check_priors
from jaxsl.data.checks import check_real, real
from jaxsl.learners.generative.covariance import Spread, whiten
from jaxsl.learners.generative.gaussian import POINT_MASS, ClassMoments, GaussianClassifier
from jaxsl.solvers.normal import nonzero


class _FullCovariance(GaussianClassifier):
    priors: Any = eqx.field(default=None, converter=real)
    shrinkage: float = eqx.field(default=0.0, converter=real)
    ddof: float = eqx.field(default=0, converter=real)

    def __check_init__(self) -> None:
        check_priors(self.priors, self.n_classes)
        check_real("shrinkage", self.shrinkage, low=0, high=1)
        check_real("ddof", self.ddof, low=0)

    def fixed_priors(self, n_classes: int) -> Any:
        return self.priors

    def complexity(self) -> float:
        return -float(self.shrinkage)

    def _whiten(
        self, scatter: Float[Array, "k d d"], divisors: Array, present: Array, moments: ClassMoments
    ) -> tuple[Array, Array]:
        d, shrinkage = scatter.shape[-1], jnp.asarray(self.shrinkage, scatter.dtype)
        sphere = jnp.trace(scatter, axis1=1, axis2=2)[:, None, None] / d * jnp.eye(d, dtype=scatter.dtype)[None]
        shrunk = ((1 - shrinkage) * scatter + shrinkage * sphere) / nonzero(divisors)[:, None, None]
        spread = Spread(
            covariances=shrunk,
            enough_rows=divisors > 0,
            within=scatter.sum(axis=0) / moments.counts.sum(),
            means=moments.means,
            centre=moments.centre,
        )
        return whiten(spread, present)


class QDA(_FullCovariance):
    """Quadratic discriminant analysis: each class has its own mean and covariance.

    If a covariance is singular, columns that are constant, or combinations of earlier ones, over all training rows
    are ignored, and the status is `rank_deficient`.

    Args:
        priors: One per class, in sorted order. By default, the classes' shares of the weight.
        shrinkage: A covariance `S` becomes `(1 - shrinkage) * S + shrinkage * trace(S) / d * I`. This depends
            on the columns' units, so put them on one scale first.
        ddof: The divisor of a covariance is `n_k - ddof`. 0 gives the maximum-likelihood fit.

    >>> import jaxsl as sl
    >>> sl.fit(QDA(), [-1, 1, -5, 5], ["narrow", "narrow", "wide", "wide"]).predict([-4, 0, 4]).tolist()
    ['wide', 'narrow', 'wide']
    """

    def estimate_spread(self, moments: ClassMoments) -> tuple[Array, Array]:
        shares, counts, _, residuals, _ = moments
        scatter = (shares.T[:, :, None] * residuals[None]).mT @ residuals
        return self._whiten(scatter, counts - jnp.asarray(self.ddof, counts.dtype), counts > 0, moments)


class LDA(_FullCovariance):
    """Linear discriminant analysis: the classes share one covariance, whose divisor is `n - K * ddof`.

    The arguments are as for `QDA`. A fit of two classes has `coef` and `intercept`, which give the log-odds.

    >>> import jaxsl as sl
    >>> fit = sl.fit(sl.LDA(), [0, 2, 4, 6], ["a", "a", "b", "b"])
    >>> fit.coef.round(9).tolist()  # the difference of the means, over the variance
    [4.0]
    """

    def estimate_spread(self, moments: ClassMoments) -> tuple[Array, Array]:
        shares, counts, _, residuals, _ = moments
        scatter = (shares.sum(axis=1, keepdims=True) * residuals).T @ residuals
        divisor = jnp.where(counts > 0, counts - jnp.asarray(self.ddof, counts.dtype), 0).sum(keepdims=True)
        return self._whiten(scatter[None], divisor, jnp.ones(1, bool), moments)


class NearestMean(GaussianClassifier):
    """The class whose mean is nearest: the Gaussian rule with equal priors and one shared spherical variance.

    >>> import jaxsl as sl
    >>> sl.fit(sl.NearestMean(), [0, 2, 10, 12], ["low", "low", "high", "high"]).predict([5, 7]).tolist()
    ['low', 'high']
    """

    def fixed_priors(self, n_classes: int) -> Any:
        return [1 / n_classes] * n_classes

    def estimate_spread(self, moments: ClassMoments) -> tuple[Array, Array]:
        squares, overall = moments.squares()
        variance = squares.sum(axis=0).mean() / moments.counts.sum()
        variance = jnp.where(variance > 0, variance, POINT_MASS * overall.mean())
        return jax.lax.rsqrt(nonzero(variance)).reshape(1, 1), variance == 0
