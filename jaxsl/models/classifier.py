"""What the built-in classifiers share."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from jaxsl.core.checks import check_whole, is_traced
from jaxsl.models.base import Model


class Classifier(Model):
    """`apply` gives `(n, K)` log-probabilities. Subclasses declare the static field `n_classes`."""

    n_classes: eqx.AbstractVar[int | None]

    def __check_init__(self) -> None:
        if self.n_classes is not None:
            check_whole("n_classes", self.n_classes, low=2)

    def counting_classes(self, y: Int[Array, " n"]) -> Self:
        """This model with `n_classes` taken from concrete labels if it was left out, and the labels checked."""
        if is_traced(y):
            return self
        with jax.ensure_compile_time_eval():
            low, high, whole = int(y.min()), int(y.max()), bool((y % 1 == 0).all())
        model = self.with_classes(max(high + 1, 2)) if self.n_classes is None else self
        if low < 0 or high >= model.classes_count or not whole:
            raise ValueError(f"In the pure layer, y must hold class numbers 0..K-1, got {low}..{high}. Use jaxsl.fit.")
        return model

    def loss(self, output: Float[Array, "n K"], y: Int[Array, " n"]) -> Float[Array, " n"]:
        """The negative log-likelihood."""
        return -of_class(output, y)

    def discriminants(self, params: PyTree, x: Float[Array, "n d"]) -> Float[Array, "n K"]:
        """One score per class, the largest winning. They are the log-probabilities up to a constant in each row."""
        return self.apply(params, x)


def membership(y: Int[Array, "*rows"], n_classes: int) -> Array:
    """One-hot flags on a new last axis."""
    return y[..., None] == jnp.arange(n_classes).reshape(*[1] * y.ndim, -1)


def of_class(values: Float[Array, "*rows K"], y: Int[Array, "*rows"]) -> Float[Array, "*rows"]:
    """Each row's value for its own class. The others may be infinite."""
    y = y.reshape(values.shape[:-1])
    if values.shape[-1] == 2:  # a sum over so short an axis is slow
        return jnp.where(y == 1, values[..., 1], values[..., 0])
    return jnp.where(membership(y, values.shape[-1]), values, 0).sum(axis=-1)


def winner(scores: Float[Array, "*rows K"]) -> Int[Array, "*rows"]:
    """The first class of largest score. For a few classes, comparisons are several times faster than `argmax`."""
    if scores.shape[-1] > 4:
        return jnp.argmax(scores, axis=-1)
    best, top = jnp.zeros(scores.shape[:-1], jnp.int32), scores[..., 0]
    for k in range(1, scores.shape[-1]):
        best, top = jnp.where(scores[..., k] > top, k, best), jnp.maximum(top, scores[..., k])
    return best
