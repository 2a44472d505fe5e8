"""The Gram matrices `X' diag(w) X` of one pool of rows `X`, for many weightings `w` at once."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

MAX_TABLE = 2**23
"""The most entries in a table of products (64 MiB)."""


class GramTable(eqx.Module):
    """Each row's products of pairs of columns. A chunk's Gram matrices are then one matrix product with it."""

    products: Float[Array, "n pairs"]
    side: int = eqx.field(static=True)

    def __init__(self, rows: Float[Any, "n side"], dtype: str) -> None:
        self.side = rows.shape[1]
        first, second = np.triu_indices(self.side)
        self.products = (rows[:, first] * rows[:, second]).astype(dtype)

    @staticmethod
    def fits(n_rows: int, side: int) -> bool:
        return n_rows * side * (side + 1) // 2 <= MAX_TABLE

    def __call__(self, weights: Float[Array, "*sets n"]) -> Float[Array, "*sets side side"]:
        pair = np.zeros((self.side, self.side), np.int32)
        pair[np.triu_indices(self.side)] = np.arange(self.products.shape[1])
        return jnp.take(weights @ self.products, np.maximum(pair, pair.T), axis=-1, mode="clip")


class GramRows(eqx.Module):
    """The same matrices from the rows themselves, where their table would be too large."""

    columns: Float[Any, "side n"]

    def __call__(self, weights: Float[Array, "*sets n"]) -> Float[Array, "*sets side side"]:
        columns = self.columns.reshape(*[1] * (weights.ndim - 1), *self.columns.shape)
        return (columns * weights[..., None, :]) @ self.columns.T


Grams = GramTable | GramRows


def worth_pooling(n_rows: int, side: int, n_train: int) -> bool:
    """Whether visiting every row for each training set costs less than gathering its own."""
    return n_rows <= (16 if GramTable.fits(n_rows, side) else 2) * n_train


def grams_of(rows: Float[Any, "n side"], dtype: str) -> Grams:
    return GramTable(rows, dtype) if GramTable.fits(*rows.shape) else GramRows(np.ascontiguousarray(rows.T, dtype))
