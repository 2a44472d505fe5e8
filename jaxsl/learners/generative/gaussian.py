"""The Gaussian log-discriminant `g_k(x) = log N(x; mu_k, S_k) + log P(k)`, and what the models built on it share."""

import abc
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Num, PRNGKeyArray

from jaxsl.base.classifier import Classifier, class_count, membership
from jaxsl.base.status import Info, Status
from jaxsl.base.tags import Padding, Tags
from jaxsl.data.arrays import input_matrix, training_arrays, weighted_mean
from jaxsl.data.checks import check_weights_count_rows
from jaxsl.learners.generative.categories import log_or_never
from jaxsl.runtime.pytrees import is_traced
from jaxsl.solvers.normal import draw_normal, log_normal, nonzero

POINT_MASS = 1e-9
"""A diagonal variance of exactly 0 is replaced by this share of the variance over all classes."""


class GaussianParams(NamedTuple):
    means: Float[Array, "K d"]
    """Measured from `centre`."""
    whitener: Array
    """Upper-triangular `V` with `V @ V.T` the inverse covariance, `(K, d, d)`; or its diagonal, `(K, d)`.

    An axis of length 1 is shared. A diagonal entry of 0 marks a column that is ignored. Densities read only the
    upper triangle. Below it, an ignored column's row holds the coefficients that give it from the earlier columns.
    """
    logits: Float[Array, " K"]
    """The log of each class's total weight. A class that has none keeps placeholders in the other fields."""
    centre: Float[Array, " d"]
    tables: tuple[Float[Array, "K L"], ...] = ()
    """For each categorical column, the log-probabilities of its `levels`."""
    levels: tuple[Float[Array, " L"], ...] = ()


class ClassMoments(NamedTuple):
    shares: Float[Array, "n K"]
    """Each row's weight, under its class."""
    counts: Float[Array, " K"]
    means: Float[Array, "K d"]
    residuals: Float[Array, "n d"]
    centre: Float[Array, " d"]

    @classmethod
    def of(cls, x: Array, y: Array, weights: Array, n_classes: int, dtype: Any) -> "ClassMoments":
        """Centres in the precision of `x`, and only then rounds to `dtype`."""
        shares = membership(y, n_classes) * weights[:, None]
        counts, centre = shares.sum(axis=0), weighted_mean(x, weights)
        # Measured from one of its own rows, a class's constant column has a variance of exactly 0.
        anchors = jnp.where(counts[:, None] > 0, x[jnp.argmax(shares, axis=0)], centre[None])
        shifted = jnp.where(weights[:, None] > 0, x - anchors[y], 0)
        offsets = shares.T @ shifted / nonzero(counts)[:, None]
        parts = shares, counts, anchors - centre[None] + offsets, shifted - offsets[y]
        return cls(*(part.astype(dtype) for part in parts), centre=centre)

    def squares(self) -> tuple[Float[Array, "K d"], Float[Array, " d"]]:
        """Each class's sums of squares, and the variances over all classes."""
        squares = self.shares.T @ self.residuals**2
        return squares, (squares.sum(axis=0) + self.counts @ self.means**2) / self.counts.sum()


class GaussianClassifier(Classifier):
    """Bayes' rule on a Gaussian for each class. Subclasses say how the covariances are estimated.

    `loss(discriminants(params, x), y)` is the generative loss `-g_y(x)`. Its weighted sum is stationary in `params`
    at a fit with no `ddof`, `shrinkage` or `smoothing`.
    """

    n_classes: int | None = eqx.field(default=None, static=True, kw_only=True, repr=False)
    dtype: str | None = eqx.field(default=None, static=True, init=False, repr=False)

    narrows_inputs: ClassVar[bool] = True
    heeds_weights = True

    @abc.abstractmethod
    def estimate_spread(self, moments: ClassMoments) -> tuple[Array, Bool[Array, ""]]:
        """A finite whitener, and whether it only stands in for that of a singular covariance."""

    @abc.abstractmethod
    def fixed_priors(self, n_classes: int) -> Any:
        """The priors, or `None` to take the classes' shares of the weight."""

    def __jaxsl_tags__(self) -> Tags:
        tags = super().__jaxsl_tags__()
        return tags.but(
            fit_class="GaussianFit", padding=Padding(work_per_row=lambda _, n_inputs: 3 * (n_inputs + 1) ** 2)
        )

    def for_weights(self, weights: np.ndarray | Array | None) -> Self:
        if not is_traced(ddof := getattr(self, "ddof", 0)) and ddof > 0:
            check_weights_count_rows("ddof", weights, "Or leave ddof at 0.")
        return self

    def train(
        self, key: PRNGKeyArray, x: Num[Array, "n *d"], y: Array, weights: Float[Array, " n"] | None = None
    ) -> tuple[GaussianParams, Info]:
        x, y, weights = training_arrays(x, y, weights)
        model = self.counting_classes(y)
        moments = ClassMoments.of(
            self.gaussian_columns(x), y.astype(jnp.int32), weights, class_count(model), self.dtype or x.dtype
        )
        whitener, singular = self.estimate_spread(moments)
        # A diagonal covariance treats each column alone, so ignoring a constant one is no compromise.
        status = Status.RANK_DEFICIENT.where(whitener.ndim == 3 and ignored_columns(whitener).any())
        status = Status.SINGULAR.where(singular, Status.MISSING_CLASS.where((moments.counts == 0).any(), status))
        status = Status.DIVERGED.where(~jnp.isfinite(moments.squares()[1]).all(), status)
        return GaussianParams(moments.means, whitener, log_or_never(moments.counts), moments.centre), Info(status)

    def apply(self, params: GaussianParams, x: Num[Array, "n *d"]) -> Float[Array, "n K"]:
        return jax.nn.log_softmax(self.discriminants(params, x))

    def discriminants(self, params: GaussianParams, x: Float[Array, "n d"]) -> Float[Array, "n K"]:
        """`g_k(x)`, the log of the joint density."""
        return self.log_densities(params, x) + self.log_priors(params)[None]

    def log_priors(self, params: GaussianParams) -> Float[Array, " K"]:
        logits, fixed = params.logits, self.fixed_priors(len(params.logits))
        if fixed is not None:
            logits = jnp.where(logits > -jnp.inf, jnp.log(jnp.asarray(fixed, logits.dtype)), -jnp.inf)
        return jax.nn.log_softmax(logits)

    def log_densities(self, params: GaussianParams, x: Float[Array, "n d"]) -> Float[Array, "n K"]:
        """`log p(x | k)`."""
        return self._log_normal(params, x)

    def _log_normal(self, params: GaussianParams, x: Array) -> Float[Array, "n K"]:
        centred = (self.gaussian_columns(input_matrix(x)) - params.centre[None]).astype(params.means.dtype)
        return jnp.where(params.logits[None] > -jnp.inf, log_normal(centred, params.means, params.whitener), -jnp.inf)

    def gaussian_columns(self, x: Float[Array, "n d"]) -> Array:
        return x

    def draw(self, params: GaussianParams, key: PRNGKeyArray, y: Int[Array, " n"]) -> Float[Array, "n d"]:
        """One row of inputs from each class of `y`."""
        v = params.whitener
        means = params.means @ _completion(v) if v.ndim == 3 else params.means
        return params.centre[None] + draw_normal(key, y, means, _roots(v))

    def covariances(self, params: GaussianParams) -> Float[Array, "K d d"]:
        roots, (n_classes, d) = _roots(params.whitener), params.means.shape
        full = roots.mT @ roots if roots.ndim == 3 else roots[:, :, None] ** 2 * jnp.eye(d, dtype=roots.dtype)[None]
        return jnp.broadcast_to(full, (n_classes, d, d))

    def describe(self, params: GaussianParams, x: Array, y: Array, weights: Array) -> dict[str, Any]:
        log_priors, v = self.log_priors(params), params.whitener
        described = {"priors": jnp.exp(log_priors), "means": params.centre[None] + params.means}
        if len(v) == 1 and len(log_priors) == 2:  # with a shared covariance, the log-odds are linear
            step = params.means[1] - params.means[0]
            coef = jnp.triu(v[0]) @ (step @ jnp.triu(v[0])) if v.ndim == 3 else v[0] ** 2 * step
            middle = params.centre + params.means.mean(axis=0)
            described |= {"coef": coef, "intercept": log_priors[1] - log_priors[0] - coef @ middle}
        return described


def ignored_columns(whitener: Float[Array, "K d d"]) -> Bool[Array, " d"]:
    """The columns that LDA or QDA has left out. They are the same for every class."""
    return whitener[0].diagonal() == 0


def _completion(whitener: Float[Array, "K d d"]) -> Float[Array, "d d"]:
    """Times this matrix, a centred row keeps the columns that are used, and gets the ignored ones that they imply."""
    return jnp.where(ignored_columns(whitener)[None], whitener[0].T, jnp.eye(whitener.shape[-1], dtype=whitener.dtype))


def _roots(whitener: Array) -> Array:
    """`root.T @ root` is the covariance of all the columns, the ignored ones included."""
    if whitener.ndim == 2:
        return jnp.where(whitener > 0, 1 / nonzero(whitener), 0)
    identity = jnp.broadcast_to(jnp.eye(whitener.shape[-1], dtype=whitener.dtype), whitener.shape)
    invertible = jnp.where(ignored_columns(whitener)[None, :, None], identity, whitener)
    return jax.lax.linalg.triangular_solve(invertible, identity, left_side=True) @ _completion(whitener)


def rounding_variance(variances: Any, locations: Any) -> Any:
    """For each column, the variance that may be mere rounding: of the covariance, or of data at these `locations`."""
    noise = variances * jnp.finfo(variances.dtype).eps.item() ** 0.8
    return noise + (locations * (4 * jnp.finfo(locations.dtype).eps.item())) ** 2


def nearness_to_singular(variances: Any, whitener: Any, locations: Any) -> Any:
    """1 or more where rounding, of the covariance or of data at these `locations`, can account for an eigenvalue.

    It sums the variance inflation factors, so it does not depend on the columns' units.
    """
    return (rounding_variance(variances, locations) * (whitener**2).sum(axis=-1)).sum(axis=-1)
