"""Centred Gram matrices of blocks of rows, which merge without cancellation.

A constant column has products of exactly 0. Were rounding left there, a solver would fit it as if it were data.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsl.core.arrays import weighted_mean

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
