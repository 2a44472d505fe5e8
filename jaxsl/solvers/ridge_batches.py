"""Ridge regression for a whole chunk of training sets, many penalties and nested widths at once.

These solvers trade generality for speed, so each also returns a condition number. Times the machine's epsilon it
bounds the relative error, and the caller sends a training set where that is too large to a more careful solver.

A problem is the Gram matrix of `[design | y]`, or those columns themselves. A penalty is a matrix `P` with a last
column for y too, and stands for `||P @ [theta, -1]||^2`.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsl.solvers.whitening import orthogonalise, whitener


class Solutions(NamedTuple):
    theta: Float[Array, "sets penalties widths q"]
    rss: Float[Array, "sets penalties widths"]
    condition: Float[Array, " sets"]


def solve_by_cholesky(
    gram: Float[Array, "sets q+1 q+1"],
    penalty: Float[Array, "#sets q q+1"] | None,
    l2: Float[Array, " penalties"],
    widths: Float[Array, "widths q"],
    typical: Array,
) -> Solutions:
    """One factorisation per penalty serves every width. `widths` marks each one's leading columns with 1.

    `typical` is the usual size of a diagonal entry: a column that has cancelled to rounding is far below it.
    """
    total = gram[:, None]
    if penalty is not None:
        total = total + l2[None, :, None, None] * (penalty.mT @ penalty)[:, None]
    v = whitener(total[..., :-1, :-1])
    along = (v * total[..., :-1, -1:]).sum(axis=-2)
    sizes = jnp.diagonal(total, axis1=-2, axis2=-1)
    objective = sizes[..., -1:] - along**2 @ widths.T
    theta, rss = _nested(v, along, objective, penalty, l2, widths)
    return Solutions(
        theta, rss, jnp.maximum(_inflation(v, sizes[..., :-1], typical), _cancellation(sizes[..., -1:], rss))
    )


def solve_by_orthogonalising(
    columns: Float[Array, "sets n q+1"],
    penalty: Float[Array, "1 q q+1"] | None,
    l2: Float[Array, " penalties"],
    widths: Float[Array, "widths q"],
    typical: Array,
) -> Solutions:
    """The same answers with about the square root of the condition number."""
    sets, q = len(columns), widths.shape[1]
    rows = jnp.broadcast_to(columns[:, None], (sets, len(l2), *columns.shape[1:]))
    sizes = typical
    if penalty is not None:
        extra = jnp.sqrt(l2)[None, :, None, None] * penalty[:, None]
        rows = jnp.concatenate([rows, jnp.broadcast_to(extra, (sets, *extra.shape[1:]))], axis=2)
        sizes = (extra[..., :-1] ** 2).sum(axis=-2)
    v, along, residual = orthogonalise(rows.reshape(-1, *rows.shape[2:]).T)
    v, along = v.reshape(sets, -1, q, q), along.reshape(sets, -1, q)
    objective = residual.reshape(sets, -1, 1) + along**2 @ (1 - widths).T
    theta, rss = _nested(v, along, objective, penalty, l2, widths)
    return Solutions(theta, jnp.maximum(rss, 0), jnp.sqrt(_inflation(v, sizes, typical)))


def solve_path(gram: Float[Array, "sets q+1 q+1"], l2: Float[Array, " penalties"], scale: Array) -> Solutions:
    """For the penalty `||theta||^2`, one factorisation serves every `l2`. `scale` bounds the rounded entries of `gram`."""
    values, vectors = jnp.linalg.eigh(gram[:, :-1, :-1], symmetrize_input=False)
    along = (vectors * gram[:, :-1, -1:]).sum(axis=1)[:, None]
    shrunk = along / (values[:, None] + l2[None, :, None])
    size = gram[:, -1:, -1:]
    rss = size - (shrunk * (along + l2[None, :, None] * shrunk)).sum(axis=-1, keepdims=True)
    condition = scale / jnp.maximum(values[:, 0] + l2.min(), 0)
    return Solutions((shrunk @ vectors.mT)[:, :, None], rss, jnp.maximum(condition, _cancellation(size, rss)))


def _nested(
    v: Array, along: Array, objective: Array, penalty: Array | None, l2: Array, widths: Array
) -> tuple[Array, Array]:
    """The whitener is triangular, so a narrower model sums fewer of the same terms."""
    theta = ((v * along[..., None, :]) @ widths.T).mT
    if penalty is None:
        return theta, objective
    rows = penalty[0] if len(penalty) == 1 else penalty[:, None]
    charged = theta @ rows[..., :-1].mT - penalty[:, None, None, :, -1]
    return theta, objective - l2[None, :, None] * (charged**2).sum(axis=-1)


def _inflation(v: Array, sizes: Array, typical: Array) -> Array:
    """The sum of the variance inflation factors, which is within a factor q of the scaled condition number."""
    return (jnp.maximum(sizes, typical) * (v**2).sum(axis=-1)).sum(axis=-1).max(axis=1)


def _cancellation(size: Array, rss: Array) -> Array:
    """A residual sum of squares found by subtraction has lost this much. It may lose two digits more than theta."""
    return (size / jnp.maximum(100 * rss, 0)).max(axis=(1, 2))
