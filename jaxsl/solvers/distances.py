"""Euclidean distances between two sets of rows, a block at a time."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsl.runtime.devices import cpu_barrier

_BLOCK_ENTRIES = 2**20
_COLUMNS_AT_ONCE = 32


def squared_distances(points: Float[Array, "m d"], rows: Float[Array, "n d"]) -> Float[Array, "m n"]:
    """From the differences. Expanding the square into a matrix product would lose inputs that are far from 0.

    The sum over columns is written out, because XLA vectorises that and not a reduction over a short axis.
    """

    def of_columns(points: Array, rows: Array) -> Array:
        start = jnp.zeros((points.shape[1], rows.shape[1]), rows.dtype)
        return sum(((a[:, None] - b[None]) ** 2 for a, b in zip(points, rows, strict=True)), start)

    d = rows.shape[1]
    if d <= _COLUMNS_AT_ONCE:
        return of_columns(points.T, rows.T)
    parts = [
        jnp.pad(a.T, ((0, -d % _COLUMNS_AT_ONCE), (0, 0))).reshape(-1, _COLUMNS_AT_ONCE, len(a)) for a in (points, rows)
    ]
    zeros = jnp.zeros((len(points), len(rows)), rows.dtype)
    return jax.lax.scan(lambda total, part: (total + cpu_barrier(of_columns(*part)), None), zeros, parts)[0]


def in_blocks(function: Callable[[Array], Any], points: Float[Array, "m d"], n_rows: int) -> Any:
    """`function(points)`, for so few points at a time that their distances to `n_rows` rows take little memory."""
    count = math.ceil(len(points) / max(_BLOCK_ENTRIES // n_rows, 1))
    if count <= 1:
        return function(points)
    blocks = jnp.pad(points, ((0, -len(points) % count), (0, 0)), mode="edge").reshape(count, -1, points.shape[1])
    return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[: len(points)], jax.lax.map(function, blocks))
