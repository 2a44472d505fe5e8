"""What the built-in classifiers share."""

import functools
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from jaxsl.core.checks import check_whole, is_traced
from jaxsl.core.trees import replace
from jaxsl.models.base import Model
from jaxsl.models.traits import class_count


class Classifier(Model):
    """`apply` gives `(n, K)` log-probabilities. Subclasses declare the static field `n_classes`."""

    n_classes: eqx.AbstractVar[int | None]

    def __check_init__(self) -> None:
        if self.n_classes is not None:
            check_whole("n_classes", self.n_classes, low=2)

    def counting_classes(self, y: Int[Array, " n"]) -> Self:
        """This model with `n_classes` taken from concrete labels if it was left out, and the labels checked."""
        return (
            self
            if is_traced(y) or (count := count_classes(self, y)) == self.n_classes
            else replace(self, n_classes=count)
        )

    def loss(self, output: Float[Array, "n K"], y: Int[Array, " n"]) -> Float[Array, " n"]:
        """The negative log-likelihood."""
        return -of_class(output, y)

    def discriminants(self, params: PyTree, x: Float[Array, "n d"]) -> Float[Array, "n K"]:
        """One score per class, the largest winning. They are the log-probabilities up to a constant in each row."""
        return self.apply(params, x)


def count_classes(model: Any, y: Int[Array, " n"]) -> int:
    """The model's `n_classes`. Concrete labels are checked against it, or give it if it was left out."""
    if is_traced(y):
        return class_count(model)
    with jax.ensure_compile_time_eval():
        low, high, whole = int(y.min()), int(y.max()), bool((y % 1 == 0).all())
    count = model.n_classes or max(high + 1, 2)
    if low < 0 or high >= count or not whole:
        raise ValueError(f"In the pure layer, y must hold class numbers 0..K-1, got {low}..{high}. Use jaxsl.fit.")
    return count


def membership(y: Int[Array, "*rows"], n_classes: int) -> Array:
    """One-hot flags on a new last axis."""
    return y[..., None] == jnp.arange(n_classes).reshape(*[1] * y.ndim, -1)


def of_class(values: Float[Array, "*rows K"], y: Int[Array, "*rows"]) -> Float[Array, "*rows"]:
    """Each row's value for its own class. The others may be infinite."""
    y = y.reshape(values.shape[:-1])
    if values.shape[-1] == 2:  # a sum over so short an axis is slow
        return jnp.where(y == 1, values[..., 1], values[..., 0])
    return jnp.where(membership(y, values.shape[-1]), values, 0).sum(axis=-1)


def winner(scores: Float[Any, "*rows K"]) -> Int[Any, "*rows"]:
    """The first class of largest score, in NumPy or JAX. What a solver's rounding alone keeps apart is a tie."""
    xp, tie = scores.__array_namespace__(), min(jnp.finfo(scores.dtype).eps.item() ** 0.5, 1e-5)
    if scores.shape[-1] > 4:
        return xp.argmax(scores >= scores.max(axis=-1, keepdims=True) - tie, axis=-1)
    # For a few classes, comparisons are several times faster.
    classes = [scores[..., k] for k in range(scores.shape[-1])]
    enough, best = functools.reduce(xp.maximum, classes) - tie, xp.zeros(scores.shape[:-1], xp.int32)
    for k in reversed(range(len(classes))):
        best = xp.where(classes[k] >= enough, k, best)
    return best
