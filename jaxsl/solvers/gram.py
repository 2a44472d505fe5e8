"""Gram matrices `X' diag(w) X` without a pass over the rows for each fit.

Resamples are many weightings of one pool of rows, so theirs are one matrix product with a table. Folds are unions of
blocks of rows, so theirs are merged from the blocks' own, which are centred so that nothing cancels.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsl.data.arrays import weighted_mean

MAX_TABLE = 2**23
"""The most entries in a table of products (64 MiB)."""

_SMALL_TABLE = 2**19


class GramTable(eqx.Module):
    """Each row's products of pairs of columns. A chunk's Gram matrices are then one matrix product with it."""

    products: Float[Any, "n pairs"]
    side: int = eqx.field(static=True)

    def __init__(self, rows: Float[Any, "n side"], dtype: str) -> None:
        self.side = rows.shape[1]
        self.products = products = np.empty((len(rows), self.side * (self.side + 1) // 2), dtype)
        for first, own in enumerate(np.split(products, np.arange(self.side, 1, -1).cumsum(), axis=1)):
            np.multiply(rows[:, first, None], rows[:, first:], out=own)  # in place, as the table may be large

    @staticmethod
    def pays(n_rows: int, side: int, n_sets: int) -> bool:
        """A large table takes about as long to make as `side` Gram matrices take without it."""
        return n_rows * side * (side + 1) // 2 <= (MAX_TABLE if n_sets >= side else _SMALL_TABLE)

    def __call__(self, weights: Float[Array, "*sets n"]) -> Float[Array, "*sets side side"]:
        pair = np.zeros((self.side, self.side), np.int32)
        pair[np.triu_indices(self.side)] = np.arange(self.products.shape[1])
        return jnp.take(weights @ self.products, np.maximum(pair, pair.T), axis=-1, mode="clip")


class GramRows(eqx.Module):
    """The same matrices from the rows themselves, where their table would not pay."""

    columns: Float[Any, "side n"]

    def __call__(self, weights: Float[Array, "*sets n"]) -> Float[Array, "*sets side side"]:
        columns = self.columns.reshape(*[1] * (weights.ndim - 1), *self.columns.shape)
        return (columns * weights[..., None, :]) @ self.columns.T


Grams = GramTable | GramRows


def worth_pooling(n_rows: int, side: int, n_train: int, n_sets: int) -> bool:
    """Whether visiting every row for each training set costs less than gathering its own."""
    return n_rows <= (16 if GramTable.pays(n_rows, side, n_sets) else 2) * n_train


def grams_of(rows: Float[Any, "n side"], dtype: str, n_sets: int) -> Grams:
    if GramTable.pays(len(rows), rows.shape[1], n_sets):
        return GramTable(rows, dtype)
    return GramRows(np.ascontiguousarray(rows.T, dtype))


_ENTRIES = 2**17  # rows are gathered a cache-sized piece at a time, so the data are read once and never copied
_HARDLY = 1e-10  # more than the relative rounding error of any mean


class Scatter(NamedTuple):
    """The total weight, the mean, and the weighted products of deviations from it. NumPy or JAX."""

    weight: Float[Any, "*blocks"]
    mean: Float[Any, "*blocks q"]
    products: Float[Any, "*blocks q q"]

    def merged(self, chosen: Any) -> "Scatter":
        """Chan's update, for all the chosen blocks at once. The others add exact zeros."""
        weights = self.weight * chosen
        anchor = self.mean[weights.argmax()]  # measured from one block's mean, equal means average exactly
        mean = anchor + weights @ (self.mean - anchor[None]) / weights.sum()
        gaps = self.mean - mean[None]
        within = (chosen @ self.products.reshape(len(weights), -1)).reshape(self.products.shape[1:])
        return Scatter(weights.sum(), mean, within + (gaps.T * weights[None]) @ gaps)

    def about(self, centre: Float[Any, " q"]) -> Float[Any, "q q"]:
        """The products of deviations from another point."""
        gap = self.mean - centre
        return self.products + self.weight * gap[:, None] * gap[None]


def scatter_of(columns: np.ndarray, y: np.ndarray, weights: np.ndarray, rows: np.ndarray) -> Scatter:
    """Of `[columns | y]` on some rows of positive weight."""
    p = columns.shape[1]
    pieces = np.array_split(rows, -(-len(rows) // max(_ENTRIES // p, 4 * p)))
    totals, means, products = np.empty(len(pieces)), np.empty((len(pieces), p + 1)), np.zeros((p + 1, p + 1))
    for i, piece in enumerate(pieces):
        x, target, w = columns[piece], y[piece], weights[piece]
        totals[i] = w.sum()
        means[i] = np.append(w @ x, w @ target) / totals[i]
        x -= means[i, :p]
        target -= means[i, p]
        if (w != 1).any():
            x *= np.sqrt(w)[:, None]
            target *= np.sqrt(w)
        products[:p, :p] += x.T @ x
        products[p] += np.append(target @ x, target @ target)
    products[:, p] = products[p]
    mean = totals @ means / totals.sum()
    products += ((means - mean).T * totals) @ (means - mean)

    # Comparing the values themselves is another pass over the data, so it is kept for columns that hardly vary.
    suspects = np.flatnonzero(np.diagonal(products)[:p] <= totals.sum() * (_HARDLY * mean[:p]) ** 2)
    values = columns[rows[:, None], suspects]
    constant = suspects[(values == values[0]).all(axis=0)]
    mean[constant] = columns[rows[0], constant]
    products[constant] = products[:, constant] = 0
    return Scatter(totals.sum(), mean, products)


def scatters_on_device(columns: Array, y: Array, weights: Array, rows: Array, present: Array) -> Scatter:
    """`scatter_of` each block of `rows`, for a GPU. Blocks are padded to one length, where `present` is False."""

    def of_block(block: tuple[Array, Array]) -> Scatter:
        values, own = jnp.column_stack([columns[block[0]], y[block[0]]]), weights[block[0]] * block[1]
        mean = weighted_mean(values, own)
        deviations = (values - mean[None]) * jnp.sqrt(own)[:, None]
        return Scatter(own.sum(), mean, deviations.T @ deviations)

    return jax.lax.map(of_block, (rows, present))
