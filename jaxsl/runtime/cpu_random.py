"""JAX's random numbers, several times sooner on a CPU. Drawing the inputs is most of the work of a large simulation.

- JAX runs the rounds of its generator, Threefry (Salmon and others, 2011), as a loop, and each turn is a pass over
  memory. Written out, the rounds are one vectorised pass, and give the same bits.
- A normal number is `erf_inv` of a uniform one, and XLA's float64 `erf_inv` calls the C library's logarithm one number
  at a time. In plain arithmetic it is vectorised too, and the same to rounding.
"""

import functools
import math
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

_LEAST_WORDS = 16  # for one key, to fill the vector lanes
_LEAST_IN_ALL = 2**14  # for fewer, the longer program would only delay a small study
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)
_LEAST_NORMALS = 2**12
_SHIFT, _DEGREE = 10.0, 29  # the shift that needs the lowest degree for an error of a few roundings
_MOST_W = 37.0  # `-log(1 - x^2)` is less for every float64 within (-1, 1)


def unrolled_threefry(equation: Any) -> Callable[[Array], Array] | None:
    """What to compute in place of an equation, if it is a large draw or split of JAX's default generator."""
    name, keys = equation.primitive.name, equation.invars[0].aval if equation.invars else None
    if name not in ("random_bits", "random_split") or keys is None or str(keys.dtype) != "key<fry>":
        return None
    shape, width = equation.params["shape"], equation.params.get("bit_width", 64)
    is_large = _LEAST_WORDS <= math.prod(shape) < 2**32 and math.prod(shape) * keys.size >= _LEAST_IN_ALL
    if not (jax.threefry_partitionable.value and width >= 32 and is_large):
        return None
    return (
        functools.partial(random_split, shape)
        if name == "random_split"
        else functools.partial(random_bits, shape, width)
    )


# These have the names of the operations that they replace, by which `effort.py` knows their cost.


def random_bits(shape: tuple[int, ...], width: int, keys: Array) -> Array:
    a, b = _enciphered_counters(keys, math.prod(shape))
    bits = a ^ b if width == 32 else a.astype(np.uint64) << 32 | b.astype(np.uint64)
    # Fused into its users, the cipher would be computed again for each of them.
    return lax.optimization_barrier(bits).reshape(*keys.shape, *shape)


def random_split(shape: tuple[int, ...], keys: Array) -> Array:
    a, b = _enciphered_counters(keys, math.prod(shape))
    if jax.enable_x64.value:  # as one word, both halves come from one pass
        both = lax.optimization_barrier(a.astype(np.uint64) << 32 | b.astype(np.uint64))
        a, b = (both >> 32).astype(np.uint32), both.astype(np.uint32)
    return jax.random.wrap_key_data(jnp.stack([a, b], axis=-1).reshape(*keys.shape, *shape, 2), impl="threefry2x32")


def _enciphered_counters(keys: Array, count: int) -> tuple[Array, Array]:
    """Entry `i` of the two words is the counter `(0, i)`, enciphered with the key."""
    flat, words = (*keys.shape, count), jax.random.key_data(keys)
    first, second = words[..., 0], words[..., 1]
    schedule = [
        lax.broadcast_in_dim(word, flat, range(keys.ndim)) for word in (first, second, first ^ second ^ _PARITY)
    ]
    a, b = schedule[0], lax.broadcasted_iota(np.uint32, flat, keys.ndim) + schedule[1]
    for turn in range(1, 6):
        for places in _ROTATIONS[(turn - 1) % 2]:
            a = lax.add(a, b)
            rotated = lax.shift_left(b, np.uint32(places)), lax.shift_right_logical(b, np.uint32(32 - places))
            b = lax.bitwise_xor(lax.bitwise_or(*rotated), a)
        a, b = lax.add(a, schedule[turn % 3]), lax.add(b, lax.add(schedule[(turn + 1) % 3], np.uint32(turn)))
    return a, b


def vectorised_erf_inv(equation: Any) -> Callable[[Array], Array] | None:
    """What to compute in place of an equation, if it is `erf_inv` of a large float64 array."""
    if equation.primitive.name != "erf_inv":
        return None
    x = equation.invars[0].aval
    return erf_inv if x.dtype == np.float64 and x.size >= _LEAST_NORMALS else None


def erf_inv(x: Array) -> Array:
    """With `w = -log(1 - x^2)`, as in Giles (2011), `x / erf_inv(x)` is close to a polynomial in `1 / (w + 10)`."""
    shape, x = x.shape, x.reshape(-1)  # a short last axis would not fill the vector lanes
    rest = (1 - x) * (1 + x)
    coefficients, (offset, scale) = _fitted_polynomial()
    divisor = _horner(coefficients, offset + scale / (_SHIFT - _log(rest)))
    at_ends = lax.select(rest == 0, lax.full_like(x, 0), lax.full_like(x, np.nan))
    return lax.optimization_barrier(x / lax.select(rest > 0, divisor, at_ends)).reshape(shape)


@functools.cache
def _fitted_polynomial() -> tuple[list[float], tuple[float, ...]]:
    """Fitted to the standard library's normal quantiles: its coefficients, and the map of its argument to (-1, 1)."""
    domain = 1 / (_SHIFT + _MOST_W), 1 / _SHIFT
    points = np.interp(np.polynomial.chebyshev.chebpts1(4 * _DEGREE), (-1, 1), domain)
    rest = np.exp(_SHIFT - 1 / points)
    x = np.sqrt(-np.expm1(_SHIFT - 1 / points))
    exact = [-statistics.NormalDist().inv_cdf(tail / 2) / 2**0.5 for tail in rest / (1 + x)]
    fit = np.polynomial.Chebyshev.fit(points, x / exact, _DEGREE, domain)
    fit += np.polynomial.Chebyshev.fit(points, x / exact - fit(points), _DEGREE, domain)  # takes out its own rounding
    return np.polynomial.chebyshev.cheb2poly(fit.coef).tolist(), tuple(map(float, fit.mapparms()))


def _log(x: Array) -> Array:
    """For `x = m 2^e` with `m` between the roots of 1/2 and 2, `log(m)` is `2 atanh(z)` for a `z` below 0.18."""
    bits, lowest = lax.bitcast_convert_type(x, np.int64), np.float64(0.5**0.5).view(np.int64)
    exponent = (bits - lowest) >> 52
    m = lax.bitcast_convert_type(bits - (exponent << 52), np.float64)
    z = 1 - 2 / (m + 1)  # XLA fuses a division only if it has one user
    series = _horner([2 / (2 * k + 1) for k in range(10)], z * z)
    return exponent.astype(np.int32).astype(np.float64) * math.log(2) + z * series


def _horner(coefficients: list[float], x: Array) -> Array:
    """The coefficients ascend. `lax` traces several times faster than the operators do."""
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = lax.add(lax.mul(total, x), coefficient)
    return total
