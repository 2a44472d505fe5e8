"""What models of categorical inputs share. A column's `levels` are the numbers that stand for its categories."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxsl.data.schema import Schema


def levels_of(schema: Schema, x: np.ndarray, column: int) -> tuple[float, ...]:
    if (text := schema.levels[column]) is not None:
        return tuple(map(float, range(len(text))))
    levels = np.unique(x[~np.isnan(x[:, column]), column])
    if (levels % 1).any() and len(levels) > max(20, len(x) / 2):
        raise ValueError(
            f"X ({schema.label(column)}) must hold categories, but it has {len(levels)} distinct values such as "
            f"{levels[np.argmax(levels % 1 != 0)]:g}. Cut it into bins (pandas.cut), or treat it as a number."
        )
    return tuple(levels.tolist())


def locate(values: Float[Array, " n"], levels: Any) -> tuple[Int[Array, " n"], Bool[Array, " n"]]:
    """Each value's position among the levels, and whether it is one of them."""
    matches = values[:, None] == jnp.asarray(levels, values.dtype)[None]
    return jnp.argmax(matches, axis=1), matches.any(axis=1)


def count(positions: Sequence[Array], known: Array, weights: Array, shape: tuple[int, ...]) -> Float[Array, "*shape"]:
    """The table of total weights."""
    return jnp.zeros(shape, weights.dtype).at[tuple(positions)].add(jnp.where(known | (weights == 0), weights, jnp.nan))


def log_frequencies(counts: Float[Array, "*parents L"], smoothing: Any, possible: Array | None = None) -> Array:
    """Smoothed log-probabilities along the last axis, uniform where there is nothing to count.

    Only the `possible` levels are smoothed: by default those that occur, so that a row of weight 0 changes nothing.
    """
    possible = counts.reshape(-1, counts.shape[-1]).sum(axis=0) != 0 if possible is None else possible
    mask = jnp.broadcast_to(possible, counts.shape)
    counts = counts + jnp.asarray(smoothing, counts.dtype)
    counts = jnp.where(counts.sum(axis=-1, keepdims=True) == 0, 1, counts)
    total = jnp.where(mask, counts, 0).sum(axis=-1, keepdims=True)
    return log_or_never(jnp.where(mask, counts, 0) / total)


def log_or_never(values: Array) -> Array:
    """The logarithm, with a gradient that is finite at 0."""
    return jnp.where(values == 0, -jnp.inf, jnp.log(jnp.where(values == 0, 1, values)))
