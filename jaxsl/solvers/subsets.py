"""Chooses the columns of least squared error, for several sizes at once: among all subsets, or stepwise.

The columns must be centred, and scaled to length 1 or left at 0. The targets' squares must add up to 1 or less.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


def best_of_all(
    columns: Float[Array, "n p"], targets: Float[Array, "n K"], sizes: Int[Any, " m"]
) -> Bool[Array, "m p"]:
    """Decides on one column after another, which doubles the subsets.

    Each subset carries the products of the remaining columns and the targets, with its own columns projected out.
    Those shrink as fast as the subsets multiply, so the whole search takes about a dozen operations per subset.
    """
    p, tolerance = columns.shape[1], _tolerance(columns)
    products = (columns.T @ jnp.concatenate([columns, targets], axis=1))[..., None]
    explained = jnp.zeros(1, columns.dtype)
    for remaining in range(p, 0, -1):
        pivot, row, rest = products[0, 0], products[0, 1:], products[1:, 1:]
        ratios = row * jnp.where(pivot > tolerance, 1 / pivot, 0)[None]  # a dependent column adds nothing
        explained = jnp.concatenate([explained, explained + (ratios * row)[remaining - 1 :].sum(axis=0)])
        products = jnp.concatenate([rest, rest - ratios[: remaining - 1, None] * row[None]], axis=-1)

    # `best[j][more, subset]` is the most that a subset of the first j columns explains with `more` of the others.
    best = [explained[None]]
    for _ in range(p):
        without, including = jnp.split(best[0], 2, axis=1)
        never = jnp.full_like(without[:1], -jnp.inf)
        best.insert(0, jnp.maximum(jnp.concatenate([without, never]), jnp.concatenate([never, including])))

    more, subset, chosen = jnp.asarray(sizes), jnp.zeros(len(sizes), jnp.int32), []
    enough = best[0][more, 0] - tolerance  # among subsets that tie, the one with the first columns wins
    for j in range(p):
        chosen.append(taken := (more > 0) & (best[j + 1][jnp.maximum(more - 1, 0), subset + 2**j] >= enough))
        more, subset = more - taken, subset + taken * 2**j
    return jnp.stack(chosen, axis=1)


def forward(columns: Float[Array, "n p"], targets: Float[Array, "n K"], sizes: Int[Any, " m"]) -> Bool[Array, "m p"]:
    """Adds the column that explains most, and projects it out of the others. A tie goes to the first."""
    p, tolerance = columns.shape[1], _tolerance(columns)

    def add(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        columns, entered = state
        squares = (columns**2).sum(axis=0)
        inverse = jnp.where(squares > tolerance, 1 / squares, 0)
        gains = jnp.where(entered < p, -1, ((targets.T @ columns) ** 2).sum(axis=0) * inverse)
        best = jnp.argmax(gains >= gains.max() - tolerance)
        columns -= jnp.outer(columns[:, best] * inverse[best], columns[:, best] @ columns)
        return columns, entered.at[best].set(step)

    sizes = jnp.asarray(sizes, jnp.int32)
    entered = jax.lax.fori_loop(jnp.int32(0), sizes.max(), add, (columns, jnp.full(p, p, jnp.int32)))[1]
    return entered[None] < sizes[:, None]


def _tolerance(columns: Array) -> Any:
    return jnp.finfo(columns.dtype).eps ** 0.75
