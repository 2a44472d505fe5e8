"""Small summaries of many replicates that merge exactly. They work on JAX and NumPy arrays alike.

`of` summarises the first axis of its arguments, leaving out the entries that `used` marks False. A tally of zeros
has seen nothing.
"""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

GROUPS = 64
"""Replicate `i` is tallied in group `i % GROUPS`. Standard errors come from comparing the groups."""


class Total(NamedTuple):
    value: Any

    @staticmethod
    def of(values: Array, used: Array) -> "Total":
        return Total(jnp.where(aligned(used, values), values, 0).sum(axis=0, dtype=float))

    def merge(self, other: "Total") -> "Total":
        return Total(self.value + other.value)


class Moments(NamedTuple):
    """A count, a mean and a sum of squared deviations. Centred and in float64, so nothing cancels."""

    n: Any
    mean: Any
    squares: Any

    @staticmethod
    def of(values: Array, used: Array) -> "Moments":
        n, mean, deviations = _centre(values, used)
        return Moments(n, mean, (deviations**2).sum(axis=0))

    def merge(self, other: "Moments") -> "Moments":
        n, mean, gap, weight = _pool(self, other)
        return Moments(n, mean, self.squares + other.squares + weight * gap * gap)


class CoMoments(NamedTuple):
    """`Moments` with the sums of products over all pairs along the last axis."""

    n: Any
    mean: Any
    products: Any

    @staticmethod
    def of(values: Array, used: Array) -> "CoMoments":
        n, mean, deviations = _centre(values, used)
        return CoMoments(n, mean, jnp.einsum("r...i,r...j->...ij", deviations, deviations))

    def merge(self, other: "CoMoments") -> "CoMoments":
        n, mean, gap, weight = _pool(self, other)
        return CoMoments(n, mean, self.products + other.products + (weight * gap)[..., None] * gap[..., None, :])


class Largest(NamedTuple):
    """The replicate with the highest score in each cell, and its values. Ties go to the lower number."""

    found: Any
    score: Any
    replicate: Any
    values: Any

    @staticmethod
    def of(scores: Array, values: Array, numbers: Array, used: Array) -> "Largest":
        used = used & ~jnp.isnan(scores)
        best, cells = jnp.argmax(jnp.where(used, scores, -jnp.inf), axis=0), jnp.arange(scores.shape[1])
        return Largest(used.any(axis=0), scores[best, cells], numbers[best], values[best, cells].astype(float))

    def merge(self, other: "Largest") -> "Largest":
        xp = self.score.__array_namespace__()
        better = (other.score > self.score) | ((other.score == self.score) & (other.replicate < self.replicate))
        take = other.found & (better | ~self.found)
        return Largest(*(xp.where(aligned(take, new), new, old) for old, new in zip(self, other, strict=True)))


Tally = Total | Moments | CoMoments | Largest
Tallies = dict[str, Any]
AnyTally = TypeVar("AnyTally")


def merge(parts: Iterable[AnyTally]) -> AnyTally:
    """Merge tallies, or pytrees of them."""

    def pair(first: Any, second: Any) -> Any:
        return jax.tree.map(lambda a, b: a.merge(b), first, second, is_leaf=lambda node: isinstance(node, Tally))

    return functools.reduce(pair, parts)


def take(tally: AnyTally, index: Any) -> AnyTally:
    return jax.tree.map(lambda array: array[index], tally)


def aligned(mask: Any, values: Any) -> Any:
    """`mask` with trailing axes added, so that it broadcasts against the leading axes of `values`."""
    return mask.reshape(mask.shape + (1,) * (values.ndim - mask.ndim))


def _centre(values: Array, used: Array) -> tuple[Array, Array, Array]:
    values, used = values.astype(float), aligned(used, values)
    n = used.sum(axis=0, dtype=float)
    mean = jnp.where(used, values, 0).sum(axis=0) / jnp.maximum(n, 1)
    return n, mean, jnp.where(used, values - mean[None], 0)


def _pool(first: Moments | CoMoments, second: Moments | CoMoments) -> tuple[Any, Any, Any, Any]:
    """Chan's update: the joint count and mean, the gap between the means, and the weight of its square."""
    n, gap = first.n + second.n, second.mean - first.mean
    share = second.n / (n + (n == 0))
    return n, first.mean + share * gap, gap, first.n * share
