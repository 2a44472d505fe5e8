"""The least few entries of each column of a matrix, in order. On a CPU, this is several times as fast as `top_k`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxsl.runtime.workarounds import top_k_in_any_order
from jaxsl.solvers.sorting import pick, sort_columns

_GROUP = 4  # entries that meet in one round of the tournament


def least(values: Float[Array, "n m"], few: int) -> tuple[Float[Array, "few m"], Int[Array, "few m"]]:
    """The least `few` of each column, ascending, and their places in it. The values must be 0 or more.

    A float64 loses the last `log2(4 few)` bits of its 52, which rounds it down. Entries that differ only there come in
    any order. No entry that is left out is less than the last that is returned.
    """
    if values.dtype != jnp.float64:  # it has no bits to spare, and `top_k` has a kernel for it
        negated, places = top_k_in_any_order(-values.T, few)
        return -negated.T, places.T
    if len(values) <= _GROUP * few:
        return _sort_with_places(values, few)

    # A tournament: the least few entries all lie in the few groups whose own least entries are least.
    values = jnp.pad(values, ((0, -len(values) % _GROUP), (0, 0)), constant_values=jnp.inf)
    n_groups = len(values) // _GROUP
    groups = least(functools.reduce(jnp.minimum, jnp.split(values, _GROUP)), few)[1]
    members = (groups[None] + n_groups * np.arange(_GROUP, dtype=np.int32)[:, None, None]).reshape(_GROUP * few, -1)
    found, places = _sort_with_places(pick(values, members), few)
    return found, pick(members, places)


def length_for(n: int, few: int) -> int:
    """The length, `n` or a little more, at which `least` need not pad a copy of its values."""
    return n if n <= _GROUP * few else _GROUP * length_for(-(-n // _GROUP), few)


def _sort_with_places(values: Float[Array, "n m"], few: int) -> tuple[Array, Array]:
    """Floats of one sign are in the order of their bits. Each carries its place in its last bits, so one sort does."""
    last_bits = 2 ** (_GROUP * few - 1).bit_length() - 1
    bits = jax.lax.bitcast_convert_type(jnp.where(values > 0, values, 0), jnp.int64)
    words = sort_columns(bits & ~last_bits | np.arange(len(values))[:, None])[:few]
    return jax.lax.bitcast_convert_type(words & ~last_bits, jnp.float64), (words & last_bits).astype(jnp.int32)
