"""Chooses the columns of least squared error, for several sizes at once: among all subsets, or stepwise.

The columns must be centred, and scaled to length 1 or left at 0. The targets' squares must add up to 1 or less.

Where one column explains nearly all of the targets, what the others add is lost in the rounding of the explained share,
or of a Gram matrix. So both searches work with the residuals themselves, and compare their lengths.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


def best_of_all(
    columns: Float[Array, "n p"], targets: Float[Array, "n K"], sizes: Int[Any, " m"]
) -> Bool[Array, "m p"]:
    """Decides on one column after another, which doubles the subsets.

    Each subset carries the triangular factor of the remaining columns and the targets, with its own columns projected
    out. Those shrink as fast as the subsets multiply, so the whole search takes a few dozen operations per subset.
    """
    p = columns.shape[1]
    factor, unexplained = (part[..., None] for part in _triangular_factor(columns, targets))
    for _ in range(p):
        # To take the first column is to drop its row. To leave it out, that row must be merged with the others.
        without, lost = _without_first_column(factor)
        adds_nothing = factor[0, 0] ** 2 <= _dependent_below(factor)
        including = jnp.where(adds_nothing[None, None], without, factor[1:, 1:])
        factor = jnp.concatenate([without, including], axis=-1)
        unexplained = jnp.concatenate([unexplained + lost, unexplained + lost * adds_nothing])

    # `best[j][more, subset]` is the least that a subset of the first j columns leaves with `more` of the others.
    best = [unexplained[None]]
    for _ in range(p):
        without, including = jnp.split(best[0], 2, axis=1)
        never = jnp.full_like(without[:1], jnp.inf)
        best.insert(0, jnp.minimum(jnp.concatenate([without, never]), jnp.concatenate([never, including])))

    more, subset, chosen = jnp.asarray(sizes), jnp.zeros(len(sizes), jnp.int32), []
    enough = _tied_with(best[0][more, 0])  # among subsets that tie, the one with the first columns wins
    for j in range(p):
        chosen.append(taken := (more > 0) & (best[j + 1][jnp.maximum(more - 1, 0), subset + 2**j] <= enough))
        more, subset = more - taken, subset + taken * 2**j
    return jnp.stack(chosen, axis=1)


def _triangular_factor(columns: Array, targets: Array) -> tuple[Float[Array, "p p+K"], Float[Array, ""]]:
    """`R` of `[columns | targets]` by modified Gram-Schmidt, and the squares that all the columns leave unexplained."""
    p = columns.shape[1]

    def project_out(rest: Array, j: Array) -> tuple[Array, Array]:
        length = jnp.linalg.norm(rest[j])
        direction = rest[j] / jnp.where(length > 0, length, 1)
        row = jnp.where(jnp.arange(len(rest)) >= j, (rest * direction[None]).sum(axis=1), 0)
        return rest - jnp.outer(row, direction), row

    rest, factor = jax.lax.scan(project_out, jnp.concatenate([columns.T, targets.T]), jnp.arange(p))
    return factor, (rest[p:] ** 2).sum()


def _without_first_column(factor: Float[Array, "r width subsets"]) -> tuple[Array, Float[Array, " subsets"]]:
    """The factor of the other columns, by Givens rotations, and the squares that only the first one explained."""

    def rotate(upper: Array, lower_and_column: tuple[Array, Array]) -> tuple[Array, Array]:
        lower, j = lower_and_column
        length = jnp.sqrt(upper[j] ** 2 + lower[j] ** 2)
        cos, sin = jnp.where(length > 0, upper[j] / length, 1)[None], jnp.where(length > 0, lower[j] / length, 0)[None]
        return cos * lower - sin * upper, cos * upper + sin * lower

    n_others = len(factor) - 1
    last, rows = jax.lax.scan(rotate, factor[0, 1:], (factor[1:, 1:], jnp.arange(n_others)), unroll=n_others <= 3)
    return rows, (last[n_others:] ** 2).sum(axis=0)


def forward(columns: Float[Array, "n p"], targets: Float[Array, "n K"], sizes: Int[Any, " m"]) -> Bool[Array, "m p"]:
    """Adds the column that leaves least, and projects it out of the targets and the others. The first wins a tie."""
    p = columns.shape[1]

    def add(step: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        columns, residuals, entered = state
        squares = (columns**2).sum(axis=0)
        slopes = (residuals.T @ columns) * (inverse := jnp.where(squares > _dependent_below(columns), 1 / squares, 0))[
            None
        ]
        unexplained = ((residuals[:, :, None] - columns[:, None] * slopes[None]) ** 2).sum(axis=(0, 1))
        unexplained = jnp.where(entered < p, jnp.inf, unexplained)
        best = jnp.argmax(unexplained <= _tied_with(unexplained.min()))
        residuals -= jnp.outer(columns[:, best], slopes[:, best])
        columns -= jnp.outer(columns[:, best] * inverse[best], columns[:, best] @ columns)
        return columns, residuals, entered.at[best].set(step)

    sizes = jnp.asarray(sizes, jnp.int32)
    entered = jax.lax.fori_loop(jnp.int32(0), sizes.max(), add, (columns, targets, jnp.full(p, p, jnp.int32)))[2]
    return entered[None] < sizes[:, None]


def _tied_with(squares: Array) -> Array:
    """The most squares that a residual can have, and be as short as this one but for rounding."""
    return (jnp.sqrt(squares) + jnp.finfo(squares.dtype).eps ** 0.75) ** 2


def _dependent_below(columns: Array) -> Any:
    """A column adds nothing if those already chosen leave no more of its squares than this."""
    return jnp.finfo(columns.dtype).eps
