"""JAX's random bits, several times sooner on a CPU.

There JAX runs the rounds of its generator, Threefry (Salmon and others, 2011), as a loop, and each turn is a pass over
memory. Written out, the rounds are one vectorised pass, and give the same bits.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jaxtyping import Array

_LEAST_WORDS = 1000  # for one key. Fewer stay in the cache, and the longer program would delay a small study
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


def unrolled_bits(equation: Any) -> Callable[[Array], Array] | None:
    """What to compute in place of an equation, if it is a large draw from JAX's default generator."""
    if equation.primitive.name != "random_bits" or str(equation.invars[0].aval.dtype) != "key<fry>":
        return None
    shape, width = equation.params["shape"], equation.params["bit_width"]
    applies = jax.threefry_partitionable.value and width >= 32 and _LEAST_WORDS <= math.prod(shape) < 2**32
    return functools.partial(_bits, shape, width) if applies else None


def _bits(shape: tuple[int, ...], width: int, keys: Array) -> Array:
    """Entry `i` is the counter `(0, i)`, enciphered with the key."""
    flat, words = (*keys.shape, math.prod(shape)), jax.random.key_data(keys)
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
    bits = a ^ b if width == 32 else a.astype(np.uint64) << 32 | b.astype(np.uint64)
    # Fused into its users, the cipher would be computed again for each of them.
    return lax.optimization_barrier(bits).reshape(*keys.shape, *shape)
