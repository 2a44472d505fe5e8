"""Sorts every column of a matrix.

On a CPU, XLA's own sort takes one column at a time and branches at every comparison. A sorting network makes the same
comparisons in every column, so it takes the columns as vector lanes, and is several times as fast.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Real

from jaxsl.runtime.devices import on_cpu


def sort_columns(values: Real[Array, "n m"]) -> Real[Array, "n m"]:
    """Ascending. No value may be NaN."""
    n = len(values)
    if not on_cpu() or n < 2:
        return jax.lax.sort(values, dimension=0, is_stable=False)
    places = jnp.arange(n, dtype=jnp.int32)

    def exchange(values: Array, stage: Array) -> tuple[Array, None]:
        power, distance, bit = stage
        is_lower = (places & power == bit) & (places < n - distance)
        is_upper = ((places - distance) & power == bit) & (places >= distance)
        others = look_up(values, places + distance * (is_lower.astype(jnp.int32) - is_upper))
        return jnp.where((values < others) == is_lower[:, None], values, others), None

    # With two stages to a turn, the second writes where the first read, and the loop copies nothing.
    return jax.lax.scan(exchange, values, jnp.asarray(_merge_exchange(n)), unroll=2)[0]


def _merge_exchange(n: int) -> Int[np.ndarray, "stages 3"]:
    """Batcher's network for any length (Knuth's algorithm 5.2.2M). The last stage may be repeated, for an even number.

    A stage `(power, distance, bit)` compares each place `i` for which `i & power == bit` with `i + distance`.
    """
    powers, stages = [2**i for i in reversed(range((n - 1).bit_length()))], []
    for p in powers:
        stages += [(p, p, 0), *((p, q - p, p) for q in powers if q > p)]
    return np.array(stages + stages[-1:] * (len(stages) % 2), np.int32)


def pick(table: Array, places: Int[Array, "few m"]) -> Array:
    """`table[places[i, j], j]`, for places that are known to be in range."""
    m = places.shape[1]
    if table.size >= 2**31:
        places = places.astype(jnp.int64)
    return look_up(table.reshape(-1, *table.shape[2:]), places * m + np.arange(m, dtype=np.int32)[None])


def look_up(table: Array, places: Array) -> Array:
    """`table[places]`, without the checks that take as long as the reading."""
    return jnp.asarray(table).at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)


def count_below(ascending: Real[Array, "n m"], values: Real[Array, "few m"]) -> Int[Array, "few m"]:
    """By bisection, how many entries of its column are less than each value, the last entry not counted."""
    last = len(ascending) - 1

    def bisect(count: Array, step: Array) -> tuple[Array, None]:
        more = jnp.minimum(count + step, last)
        return jnp.where(pick(ascending, jnp.maximum(more - 1, 0)) < values, more, count), None

    steps = 2 ** np.arange(last.bit_length(), dtype=np.int32)[::-1]
    return jax.lax.scan(bisect, jnp.zeros(values.shape, jnp.int32), jnp.asarray(steps))[0]
