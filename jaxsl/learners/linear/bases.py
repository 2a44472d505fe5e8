"""Bases turn `(n, d)` inputs into `(n, p)` columns. None holds a constant column: the model adds the intercept."""

import functools
import itertools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxsl.base.basis import Basis
from jaxsl.data.arrays import weighted_mean
from jaxsl.data.checks import check_real, check_whole, real, whole
from jaxsl.learners.mlp.activations import Activation, as_activation

MAX_COLUMNS = 20_000
"""Solvers hold square matrices of this side, 3 GiB each in float64."""


class Polynomial(Basis):
    """Raw powers up to `degree`; with several inputs every monomial, lower degrees first. Degree 0 has no columns.

    >>> Polynomial(2)([[2.0, 3.0]]).tolist()
    [[2.0, 3.0, 4.0, 6.0, 9.0]]
    """

    degree: int = eqx.field(converter=whole)

    def __check_init__(self) -> None:
        check_whole("degree", self.degree, high=100)

    def n_columns(self, n_inputs: int) -> int:
        return math.comb(n_inputs + self.degree, n_inputs) - 1

    def column_names(self, inputs: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(
            " * ".join(inputs[j] + (f"^{power}" if power > 1 else "") for j, power in enumerate(powers) if power)
            for powers in monomial_exponents(len(inputs), self.degree).T[1:]
        )

    def condition(self, state: PyTree, x: Array, weights: Array, shift: bool) -> tuple[Array, Array]:
        # Powers of inputs in [-1, 1] give 13 digits on NIST's Filip data; scaling the raw powers gives 7.
        centre = weighted_mean(x, weights) if shift else jnp.zeros_like(x[0])
        reach = jnp.where(weights[:, None] > 0, jnp.abs(x - centre[None]), 0).max(axis=0)
        return jax.lax.stop_gradient((centre, jnp.where(reach > 0, reach, 1)))

    def columns(self, state: tuple[Array, Array] | None, x: Array) -> Array:
        if state is not None:
            x = (x - state[0][None]) / state[1][None]
        x = x.T  # joining along the first axis copies whole rows, and is several times faster
        blocks = [x[:0], x][: self.degree + 1]
        for degree in range(2, self.degree + 1):
            parent, factor = _recipe(len(x), degree)
            blocks.append(blocks[-1] * x if len(x) == 1 else blocks[-1][parent] * x[factor])
        return jnp.concatenate(blocks).T

    def conversion(self, state: tuple[Array, Array] | None) -> tuple[Array, Array] | None:
        if state is None:
            return None
        centre, reach = state
        return self._expand(1 / reach, -centre / reach), self._expand(reach, centre)

    def _expand(self, slope: Array, offset: Array) -> Array:
        """Column `j` writes monomial `j` of `slope * x + offset` in the monomials of `x`, by the binomial theorem."""
        powers = np.arange(self.degree + 1)
        binomial = np.array([[math.comb(j, i) for j in powers] for i in powers], dtype=slope.dtype)
        lag = np.maximum(powers[None] - powers[:, None], 0)

        def times_input(product: Array, line: tuple[Array, Array, Array]) -> tuple[Array, None]:
            slope, offset, exponent = line
            table = binomial * _powers(slope, self.degree)[:, None] * _powers(offset, self.degree)[lag]
            return product * table[exponent[:, None], exponent[None]], None

        exponents = monomial_exponents(len(slope), self.degree)
        ones = jnp.ones((exponents.shape[1],) * 2, slope.dtype)
        return jax.lax.scan(times_input, ones, (slope, offset, jnp.asarray(exponents)))[0]


def _powers(value: Array, degree: int) -> Array:
    return jnp.stack([value**power for power in range(degree + 1)])


def _monomials(n_inputs: int, degree: int) -> list[tuple[int, ...]]:
    return list(itertools.combinations_with_replacement(range(n_inputs), degree))


@functools.cache
def _recipe(n_inputs: int, degree: int) -> tuple[np.ndarray, np.ndarray]:
    """Each monomial of `degree` as one of the degree below, times an input."""
    below = {monomial: position for position, monomial in enumerate(_monomials(n_inputs, degree - 1))}
    parent, factor = np.array([(below[m[:-1]], m[-1]) for m in _monomials(n_inputs, degree)], dtype=np.int32).T
    return parent, factor


@functools.cache
def monomial_exponents(n_inputs: int, degree: int) -> np.ndarray:
    """`(inputs, monomials)`, the constant first."""
    monomials = [m for power in range(degree + 1) for m in _monomials(n_inputs, power)]
    return np.array([np.bincount(np.array(m, dtype=int), minlength=n_inputs) for m in monomials], dtype=np.int32).T


class GaussianBumps(Basis):
    """`exp(-(x - c)^2 / (2 width^2))` for each centre `c` in `linspace(low, high, count)`.

    With several inputs, each gets its own `count` bumps, so the model is additive.

    Args:
        low, high: The first and the last centre. `None` is the least, or the greatest, input of each training set.

    >>> [round(value, 3) for value in GaussianBumps(2, width=1.0)([[0.0]])[0].tolist()]
    [1.0, 0.607]
    """

    count: int = eqx.field(converter=whole)
    width: float = eqx.field(converter=real)
    low: float | None = eqx.field(default=0.0, converter=real)
    high: float | None = eqx.field(default=1.0, converter=real)

    def __check_init__(self) -> None:
        check_whole("count", self.count, low=1, high=MAX_COLUMNS)
        check_real("width", self.width, low=0, strict=True)
        for name, end in ("low", self.low), ("high", self.high):
            if end is not None:
                check_real(name, end)

    @property
    def varies_by_fit(self) -> bool:
        return self.low is None or self.high is None

    def n_columns(self, n_inputs: int) -> int:
        return n_inputs * self.count

    def column_names(self, inputs: tuple[str, ...]) -> tuple[str, ...]:
        if self.low is None or self.high is None:
            return tuple(f"{name} bump {k + 1}" for name in inputs for k in range(self.count))
        centres = np.linspace(self.low, self.high, self.count)
        return tuple(f"{name} near {centre:.4g}" for name in inputs for centre in centres)

    def draw(self, key: PRNGKeyArray, x: Array) -> tuple[Array, Array] | None:
        if not self.varies_by_fit:
            return None
        low, high = x.min() if self.low is None else self.low, x.max() if self.high is None else self.high
        return jnp.asarray(low, x.dtype), jnp.asarray(high, x.dtype)

    def columns(self, state: tuple[Array, Array] | None, x: Array) -> Array:
        low, high = state or (self.low, self.high)
        if low is None or high is None:
            raise ValueError("These bumps take their range from a training set. Fit a model, or give low and high.")
        centres = jnp.linspace(low, high, self.count, dtype=x.dtype)
        distance = (x[:, :, None] - centres[None, None]) / jnp.asarray(self.width, x.dtype)
        return jnp.exp(-0.5 * distance**2).reshape(len(x), -1)


class RandomFeatures(Basis):
    """`activation(x @ w + b) / sqrt(count)` for `count` pairs `(w, b)`, drawn anew for each fit from the learner's key.

    Dividing by `sqrt(count)` gives `l2` the same meaning at every count.

    Args:
        activation: `"relu"`, `"tanh"`, `"sigmoid"`, `"gelu"`, `"cos"`, or a JAX function.
        scale: With `d` inputs, each entry of `w` is Gaussian with standard deviation `scale / sqrt(d)`.
        offset: `b` is Gaussian with this standard deviation.

    >>> import jaxsl as sl
    >>> model = sl.LinearRegression(sl.RandomFeatures(20, "tanh"), l2=0.01)
    >>> sl.fit(model, [0, 1, 2], [0, 1, 0]).coef.shape
    (20,)
    """

    count: int = eqx.field(converter=whole)
    activation: Activation = "relu"
    scale: float = eqx.field(default=1.0, converter=real)
    offset: float = eqx.field(default=1.0, converter=real)

    def __check_init__(self) -> None:
        check_whole("count", self.count, low=1, high=MAX_COLUMNS)
        check_real("scale", self.scale, low=0, strict=True)
        check_real("offset", self.offset, low=0)
        as_activation(self.activation)

    @property
    def varies_by_fit(self) -> bool:
        return True

    def n_columns(self, n_inputs: int) -> int:
        return self.count

    def draw(self, key: PRNGKeyArray, x: Float[Array, "n d"]) -> Float[Array, "count d+1"]:
        # One row per feature, so that a larger count keeps the features of a smaller one.
        return jax.random.normal(key, (self.count, x.shape[1] + 1), x.dtype)

    def columns(self, state: Float[Array, "count d+1"] | None, x: Float[Array, "n d"]) -> Float[Array, "n count"]:
        if state is None:
            raise ValueError("Random features need a draw: use basis.columns(basis.draw(key, x), x).")
        scale, offset = jnp.asarray(self.scale, x.dtype), jnp.asarray(self.offset, x.dtype)
        scores = x @ state[:, 1:].T * (scale / x.shape[1] ** 0.5) + offset * state[None, :, 0]
        return as_activation(self.activation)(scores) / self.count**0.5
