"""What growing a tree starts from, and what it returns. `by_node.py` and `by_level.py` both keep to this."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt16

from jaxsl.runtime.devices import gpu_barrier, unbatched_on_cpu
from jaxsl.solvers.sorting import count_below, sort_columns


class Problem(NamedTuple):
    entries: Array
    """`(d, n)`, each column ascending. An entry has the rank of its value in the high bits, and its row in the low."""
    targets: Array
    """`(n, K)`."""
    weights: Array
    draw_order: Array | None
    """`(nodes, d)`. Of the columns that can split a node, only those with its lowest number here compete."""
    max_depth: Array
    min_leaf: Array


class Grown(NamedTuple):
    """Nodes are numbered level by level, and there are `2 n` places."""

    splits: Int[Array, "*trees nodes 4"]
    """The column, the left child or else 0, and the rows on either side of the threshold."""
    means: Float[Array, "*trees nodes K"]


def prepare(
    x: Float[Array, "n d"],
    targets: Float[Array, "n K"],
    weights: Float[Array, " n"],
    draw_order: UInt16[Array, "nodes d"] | None,
    max_depth: Any,
    min_leaf: Any,
) -> Problem:
    """Sort the columns, and scale the weights. Under `vmap`, trees with the same `x` share the sort."""
    # A gain multiplies weights together, which must not underflow. Dividing them by a power of 2 adds no rounding.
    floats = jnp.finfo(weights.dtype)
    unit = jax.lax.reduce_precision(gpu_barrier(jax.lax.stop_gradient(weights)).max(), floats.nexp, mantissa_bits=0)
    lightest = float(floats.tiny) ** 0.4
    weights = jnp.where(weights > 0, jnp.maximum(weights / unit, lightest), 0)
    limits = jnp.asarray(max_depth, jnp.int32), jnp.maximum(min_leaf / unit, lightest).astype(weights.dtype)
    return Problem(unbatched_on_cpu(_sorted_entries, x), targets, weights, draw_order, *limits)


def _sorted_entries(x: Float[Array, "n d"]) -> Array:
    word = jnp.uint32 if len(x) <= 2**16 else jnp.uint64
    if jax.dtypes.canonicalize_dtype(word) != word:
        raise ValueError(
            "A tree on over 65,536 rows needs 64 bits. Use jaxsl.fit, or work within jax.enable_x64(True)."
        )
    x = jnp.where(jnp.isnan(x), jnp.inf, x)  # a row of weight 0 may hold anything
    ranks = count_below(sort_columns(x), x).astype(word)
    return sort_columns(ranks << row_bits(len(x)) | jax.lax.broadcasted_iota(word, x.shape, 0)).T


def row_bits(n: int) -> int:
    """How many low bits of an entry hold its row."""
    return max(n - 1, 1).bit_length()


def tie_tolerance(dtype: Any) -> float:
    """Gains, as shares of a node's squared error, count as equal if they are this close. So rounding breaks no tie."""
    return float(jnp.finfo(dtype).eps) ** 0.75
