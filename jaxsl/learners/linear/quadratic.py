"""The matrix `G = X'X + diag(ridge)` of a lasso, in a form that is never much larger than `X`."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

_LEAST_SLOTS = 128


def is_wide(n_rows: int, n_columns: int) -> bool:
    return n_columns > max(2 * n_rows, _LEAST_SLOTS)


class Quadratic(NamedTuple):
    matrix: Float[Array, "q n"]
    """`X'` if `X` is wide, and otherwise `X'X`."""
    ridge: Float[Array, " q"]

    @property
    def is_wide(self) -> bool:
        return self.matrix.shape[0] > self.matrix.shape[1]

    @property
    def n_slots(self) -> int:
        """The most active columns that a path holds. Only with a ridge can they outnumber the rows."""
        return max(5 * self.matrix.shape[1] // 4, _LEAST_SLOTS) if self.is_wide else len(self.matrix)

    @property
    def diagonal(self) -> Float[Array, " q"]:
        return self.ridge + ((self.matrix**2).sum(axis=1) if self.is_wide else jnp.diagonal(self.matrix))

    def times(self, theta: Float[Array, "m q"]) -> Float[Array, "m q"]:
        product = theta @ self.matrix
        return (product @ self.matrix.T if self.is_wide else product) + self.ridge[None] * theta


class Inverse(NamedTuple):
    """`diag(diagonal) + sign * factor' factor`: that of the active block of `G`, with zeros elsewhere."""

    diagonal: Float[Array, " q"]
    factor: Float[Array, "slots q"]
    sign: Float[Array, ""]

    def times(self, vector: Float[Array, " q"]) -> Float[Array, " q"]:
        return self.diagonal * vector + self.sign * (self.factor @ vector) @ self.factor
