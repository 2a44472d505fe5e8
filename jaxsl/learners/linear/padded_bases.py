"""A built-in basis with zero columns added, so that every `degree` or `count` of a grid has one shape and one program.

The true size is traced. The columns that remain keep their order, and their values to rounding.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree

from jaxsl.base.basis import Basis, as_basis
from jaxsl.learners.linear.bases import GaussianBumps, Polynomial, RandomFeatures, monomial_exponents
from jaxsl.runtime.pytrees import replace

SIZE_FIELDS: dict[type, str] = {Polynomial: "degree", GaussianBumps: "count", RandomFeatures: "count"}


class PaddedBasis(Basis):
    widest: Basis
    absent: Bool[Any, " p"]

    @property
    def padding_columns(self) -> Bool[Any, " p"]:
        return self.absent

    @property
    def varies_by_fit(self) -> bool:
        return self.widest.varies_by_fit

    def n_columns(self, n_inputs: int) -> int:
        return len(self.absent)

    def condition(self, state: PyTree, x: Array, weights: Array, shift: bool) -> PyTree:
        return self.widest.condition(state, x, weights, shift)

    def conversion(self, state: PyTree) -> tuple[Array, Array] | None:
        """An absent column must convert to itself. Otherwise its coefficient could lower the others' penalty."""
        if (matrices := self.widest.conversion(state)) is None:
            return None
        absent, identity = jnp.pad(self.absent, (1, 0)), jnp.eye(len(matrices[0]), dtype=matrices[0].dtype)
        to_user, from_user = (jnp.where(absent[:, None] | absent[None], identity, matrix) for matrix in matrices)
        return to_user, from_user

    def columns(self, state: PyTree, x: Array) -> Array:
        return jnp.where(self.absent[None], 0, self.widest.columns(state, x))

    def on_own_columns(self) -> Basis:
        return PaddedBasis(as_basis(None), self.absent)


class _PaddedRandomFeatures(PaddedBasis):
    n_inputs: Int[Any, ""]

    def draw(self, key: PRNGKeyArray, x: Array) -> Array:
        """A draw for fewer inputs holds the same random numbers as one for more, in the same flat order."""
        wide = self.widest.draw(key, x)
        count, width = wide.shape
        return wide.reshape(-1)[jnp.arange(count)[:, None] * (self.n_inputs + 1) + jnp.arange(width)[None]]

    def columns(self, state: PyTree, x: Array) -> Array:
        return super().columns(state, x) * jnp.sqrt(len(self.absent) / (~self.absent).sum()).astype(x.dtype)


class _PaddedBumps(PaddedBasis):
    """For bumps whose range comes from each training set."""

    count: Int[Any, ""]
    n_inputs: Int[Any, ""]

    def draw(self, key: PRNGKeyArray, x: Array) -> tuple[Array, Array]:
        low, high = self.widest.draw(key, jnp.where(jnp.arange(x.shape[1])[None] < self.n_inputs, x, x[:, :1]))
        return low, _last_centre(low, high, jnp.maximum(self.count, 2), len(self.absent) // x.shape[1])


def _last_centre(low: Any, high: Any, count: Any, size: int) -> Any:
    """Of `size` bumps. The first `count` span `low..high`, and the others go on at the same spacing."""
    return high + (high - low) / (count - 1) * (size - count)


class _FirstInputs(Basis):
    count: int

    def columns(self, state: None, x: Array) -> Array:
        return x[:, : self.count]


def padded_inputs(n_inputs: int, kept: int) -> PaddedBasis:
    """For a model with no basis: the first `kept` of some padded inputs, of which `n_inputs` are true."""
    return PaddedBasis(_FirstInputs(kept), np.arange(kept) >= n_inputs)


def padded_basis(basis: Any, size: int, n_inputs: int, width: int) -> PaddedBasis:
    """`basis` with the shape that it would have at a larger `degree` or `count`, on inputs padded to `width`."""
    absent_inputs = np.arange(width) >= n_inputs
    if isinstance(basis, Polynomial):
        exponents = monomial_exponents(width, size)[:, 1:]
        absent = (exponents.sum(axis=0) > basis.degree) | exponents[absent_inputs].any(axis=0)
        return PaddedBasis(Polynomial(size), absent)
    absent = np.arange(size) >= basis.count
    if isinstance(basis, GaussianBumps):
        widest, absent = replace(basis, count=size), (absent_inputs[:, None] | absent[None]).ravel()
        if basis.varies_by_fit:
            return _PaddedBumps(widest, absent, np.int32(basis.count), np.int32(n_inputs))
        return PaddedBasis(replace(widest, high=_last_centre(basis.low, basis.high, max(basis.count, 2), size)), absent)
    widest = replace(basis, count=size, scale=basis.scale * (width / n_inputs) ** 0.5)
    return _PaddedRandomFeatures(widest, absent, np.int32(n_inputs))
