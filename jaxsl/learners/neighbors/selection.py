"""The least few entries of each column of a matrix, in order.

XLA's own `sort` and `top_k` take one column at a time on a CPU, and branch at every comparison. A sorting network makes
the same comparisons in every column, so it takes the columns as vector lanes, and is about five times as fast.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxsl.runtime.devices import on_cpu
from jaxsl.runtime.workarounds import top_k_in_any_order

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
    members = (n_groups * np.arange(_GROUP, dtype=np.int32)[:, None, None] + groups[None]).reshape(_GROUP * few, -1)
    found, places = _sort_with_places(pick(values, members), few)
    return found, pick(members, places)


def length_for(n: int, few: int) -> int:
    """The length, `n` or a little more, at which `least` need not pad a copy of its values."""
    return n if n <= _GROUP * few else _GROUP * length_for(-(-n // _GROUP), few)


def pick(table: Array, places: Int[Array, "few m"]) -> Array:
    """`table[places[i, j], j]`, for places that are known to be in range."""
    m = places.shape[1]
    return look_up(table.reshape(-1, *table.shape[2:]), places * m + np.arange(m, dtype=np.int32)[None])


def look_up(table: Array, places: Array) -> Array:
    """`table[places]`, without the checks that take as long as the reading."""
    return jnp.asarray(table).at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _sort_with_places(values: Float[Array, "n m"], few: int) -> tuple[Array, Array]:
    """Floats of one sign are in the order of their bits. Each carries its place in its last bits, so one sort does."""
    last_bits = 2 ** (_GROUP * few - 1).bit_length() - 1
    words = jax.lax.bitcast_convert_type(jnp.where(values > 0, values, 0), jnp.int64) & ~last_bits | np.arange(len(values))[:, None]
    words = (_by_network(words) if on_cpu() else jax.lax.sort(words, dimension=0, is_stable=False))[:few]
    return jax.lax.bitcast_convert_type(words & ~last_bits, jnp.float64), (words & last_bits).astype(jnp.int32)


def _by_network(words: Int[Array, "n m"]) -> Int[Array, "n m"]:
    places = np.arange(len(words), dtype=np.int32)

    def exchange(words: Array, partners: Array) -> tuple[Array, None]:
        others = look_up(words, partners)
        return jnp.where((words < others) == (places < partners)[:, None], words, others), None

    # With two stages to a turn, the second writes where the first read, and the loop copies nothing.
    return jax.lax.scan(exchange, words, _merge_exchange(len(words)), unroll=2)[0]


@functools.cache
def _merge_exchange(n: int) -> Int[np.ndarray, "stages n"]:
    """Batcher's network for any length (Knuth's algorithm 5.2.2M): the partner of each place, or itself, at each stage.

    An idle stage makes their number even.
    """
    places, stages = np.arange(n, dtype=np.int32), []
    powers = [2**i for i in reversed(range((n - 1).bit_length()))]
    for p in powers:
        for distance, bit in [(p, 0), *((q - p, p) for q in powers if q > p)]:
            lower = places[(places & p == bit) & (places + distance < n)]
            partners = places.copy()
            partners[lower], partners[lower + distance] = lower + distance, lower
            stages.append(partners)
    return np.array(stages + [places] * (len(stages) % 2), np.int32).reshape(-1, n)
