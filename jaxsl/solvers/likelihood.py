"""The penalised logistic and softmax likelihoods, with what Newton's method asks of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Bool, Float

from jaxsl.solvers.whitening import whitener

_FEW_CLASSES = 4
BLOCK_ENTRIES = 2**18  # the most entries of a temporary array that grows with the rows, classes and columns at once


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
    root: Float[Array, "m q"] | None
    """`None` for the identity."""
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
        if self.root is None:
            return 2 * theta * self.strength[None] + self.pin @ theta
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

    def hessian_times(self, curvature: Array, change: Array, design: Array) -> Array:
        """For a `change` of `theta`. The products are in the precision of `design`, which may be a coarser copy."""
        if len(self.labels) == 2:
            return (curvature.astype(design.dtype) * (change.astype(design.dtype) @ design.T)) @ design + self.pull(
                change
            )
        # The contrasts act on the coefficients, which are fewer than the scores.
        proba, weights, by_class = (
            a.astype(design.dtype) for a in (curvature, self.weights, self.contrasts.T @ change)
        )
        scores = by_class @ design.T
        bent = weights[None] * proba * (scores - (proba * scores).sum(axis=0)[None])
        return self.contrasts @ (bent @ design) + self.pull(change)

    def summed_curvature(self, curvature: Array) -> Float[Array, "K-1 K-1"]:
        """The Hessian for a column of ones, without the penalty."""
        if len(self.labels) == 2:
            return curvature.sum()[None, None] + self.pin
        weighted = curvature * self.weights[None]
        return self.contrasts @ (jnp.diag(weighted.sum(axis=1)) - weighted @ curvature.T) @ self.contrasts.T + self.pin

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
        count = -(-n // max(BLOCK_ENTRIES // (n_classes * q), 256))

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
        return jnp.diag(self.strength) if self.root is None else (self.root.T * self.strength[None]) @ self.root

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


class CountLikelihood(Likelihood):
    """Poisson's, for Newton's method by products alone. `labels` is one row of counts, and `root` is `None`."""

    @property
    def present(self) -> Bool[Array, " K"]:
        return jnp.ones(2, bool)  # counts have no class that could be missing

    def evaluate(self, theta: Array, scores: Array) -> tuple[Array, Array, Array]:
        weights, pull = self.weights[None], 2 * theta * self.strength[None]
        means = jnp.exp(scores)
        # Less its least value, a row's loss stays small beside the rounding of the gains.
        losses = means - self.labels * (1 + scores - jnp.log(jnp.where(self.labels > 0, self.labels, 1)))
        gradient = (weights * (means - self.labels)) @ self.design + pull
        return (weights * losses).sum() + (theta * pull).sum() / 2, gradient, weights * means

    def hessian_times(self, curvature: Array, change: Array, design: Array) -> Array:
        bent = curvature.astype(design.dtype) * (change.astype(design.dtype) @ design.T)
        return bent @ design + 2 * change * self.strength[None]

    def summed_curvature(self, curvature: Array) -> Float[Array, "1 1"]:
        return curvature.sum()[None, None]
