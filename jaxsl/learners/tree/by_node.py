"""Grows a tree on a CPU: node by node, in one kernel.

A node is a run of positions, the same in every column, and its rows are in ascending order there. Its best split comes
from running sums along the columns that it drew. Splitting it partitions each column's run and keeps the order, so
nothing is sorted again. A level reads its own layout, and writes that of the next.

A turn of a loop costs about as much as the work on one entry, so each turn serves a block of columns.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array

from jaxsl.learners.tree.kernel import Index, get, loop, one_kernel, put
from jaxsl.learners.tree.problem import Grown, Problem, row_bits, tie_tolerance
from jaxsl.runtime.effort import at_most

_ZERO = Index(0)
_MOST_COLUMNS = 20  # in a block


class _Level(NamedTuple):
    entries: Array
    """`(d, n)`, node by node."""
    runs: Array
    """The start and the end of each of its nodes."""
    n_nodes: Array
    """Of this level and those above it."""
    grown: Grown
    residuals: Array
    """By row, its weight and its weighted targets about its node's mean. Only the node being visited is up to date."""
    goes_right: Array
    """By row, in the same way."""


class _Node(NamedTuple):
    start: Array
    end: Array
    """The same as `start` if the node may not be split, so that the loops over its rows do nothing."""
    weight: Array
    squares: Array


class _Split(NamedTuple):
    gain: Array
    """As a share of the node's squared error."""
    column: Array
    middle: Array
    """The first position that goes right, or 0 if there is no split."""


@sequential_vmap
def grow_by_node(problem: Problem) -> Grown:
    absent = problem.weights <= 0
    return _grow(problem, absent.astype(jnp.uint8), (~absent).sum(dtype=Index))


@one_kernel
def _grow(problem: Problem, absent: Array, n_present: Array) -> Grown:
    d, n = problem.entries.shape
    n_targets, dtype = problem.targets.shape[1], problem.weights.dtype
    root = _Level(
        entries=_partition(problem.entries, jnp.zeros_like(problem.entries), absent, _ZERO, n_present, Index(n), d),
        runs=put(jnp.zeros((n + 2, 2), Index), n_present, _ZERO, Index(1)),
        n_nodes=jnp.ones((), Index),
        grown=Grown(jnp.zeros((2 * n, 4), jnp.int32), jnp.zeros((2 * n, n_targets), dtype)),
        residuals=jnp.zeros((n, 1 + n_targets), dtype),
        goes_right=absent,
    )

    def next_level(state: tuple[Array, Any, _Level]) -> tuple[Array, Any, _Level]:
        depth, first, level = state
        visit = functools.partial(_visit, problem, depth, first, level)
        fresh = level._replace(entries=jnp.zeros_like(level.entries), runs=jnp.zeros_like(level.runs))
        return depth + 1, level.n_nodes, loop(first, level.n_nodes, visit, fresh)

    with at_most(60):  # thrice the usual depth, as these loops gain thrice as much from optimising as others do
        end = lax.while_loop(lambda state: state[1] < state[2].n_nodes, next_level, (jnp.int32(0), _ZERO, root))
    return end[2].grown


def _visit(problem: Problem, depth: Array, first: Array, level: _Level, number: Array, new: _Level) -> _Level:
    """Record the node of this `number`, and add its children to the `new` level. Its own starts at the node `first`."""
    (d, n), entries = problem.entries.shape, level.entries
    start, end = get(level.runs, number - first)

    def row_at(column: Any, position: Array) -> Array:
        return _row(get(entries, column, position), n)

    # Measured from one of the node's own targets, those of a pure node are exactly 0.
    anchor = get(problem.targets, row_at(_ZERO, start))

    def add_row(position: Array, sums: tuple[Any, ...]) -> tuple[Any, ...]:
        row = row_at(_ZERO, position)
        weight, gap = get(problem.weights, row), get(problem.targets, row) - anchor
        return sums[0] + weight, sums[1] + weight * gap, sums[2] + weight * (gap * gap).sum()

    nothing = np.zeros((), anchor.dtype)
    total, shift, squares = loop(start, end, add_row, (nothing, jnp.zeros_like(anchor), nothing))
    shift, least = shift / total, 2 * problem.min_leaf * (1 - 2 * tie_tolerance(anchor.dtype))
    is_open = (squares > 0) & (depth < problem.max_depth) & (total >= least)
    node = _Node(start, lax.select(is_open, end, start), total, squares)

    def centre(position: Array, residuals: Array) -> Array:
        row = row_at(_ZERO, position)
        weight, gap = get(problem.weights, row), get(problem.targets, row) - anchor
        return put(residuals, jnp.concatenate([weight[None], weight * (gap - shift)]), row)

    residuals = loop(start, node.end, centre, new.residuals)
    _, column, middle = _best_split(problem, entries, residuals, number, node)
    splits = middle > 0

    def mark(position: Array, goes_right: Array) -> Array:
        return put(goes_right, (position >= middle).astype(jnp.uint8), row_at(column, position))

    def record(_: Array, table: Array) -> Array:
        beside = jnp.broadcast_to(_row(lax.dynamic_slice(entries, (column, middle - 1), (1, min(n, 2)))[0], n), 2)
        return put(table, jnp.concatenate([column[None], new.n_nodes[None], beside]).astype(jnp.int32), number)

    def add_children(_: Array, runs: Array) -> Array:
        children = jnp.stack([start, middle, middle, end]).reshape(2, 2)
        return lax.dynamic_update_slice(runs, children, (new.n_nodes - level.n_nodes, _ZERO))

    goes_right = loop(start, lax.select(splits, end, start), mark, new.goes_right)
    may_split_again = (depth + 1 < problem.max_depth) & (end - start > 2)
    n_columns = splits * lax.select(may_split_again, Index(d), Index(1))  # a leaf's mean needs only one column
    once = splits.astype(Index)  # a loop of one turn or none stands for an `if`, which would copy its arrays
    return _Level(
        entries=_partition(entries, new.entries, goes_right, start, middle, end, n_columns),
        runs=loop(0, once, add_children, new.runs),
        n_nodes=new.n_nodes + 2 * once,
        grown=Grown(loop(0, once, record, new.grown.splits), put(new.grown.means, anchor + shift, number)),
        residuals=residuals,
        goes_right=goes_right,
    )


def _best_split(problem: Problem, entries: Array, residuals: Array, number: Array, node: _Node) -> _Split:
    """Among the columns that the node drew; or, if none of those can split it, among all in the order of their draw."""
    d, order, is_open = len(entries), problem.draw_order, node.end > node.start
    tolerance, width = tie_tolerance(residuals.dtype), _block_width(d if order is None else max(d // 3, 1))
    lanes = np.arange(width, dtype=Index)

    def among(columns_at: Callable[[Array], Array], count: Any, best: _Split) -> _Split:
        def try_block(block: Array, best: _Split) -> _Split:
            columns = columns_at(jnp.minimum(block * width + lanes, count - 1))
            gains, middles = _search(entries, residuals, columns, node, problem.min_leaf)
            if order is not None:  # a gain is at most 1, so this puts a column that was drawn later behind
                gains -= 2 * get(order, jnp.full_like(columns, number), columns).astype(gains.dtype)
            lane = jnp.where(gains >= (gain := gains.max()) - tolerance, lanes, width).min()  # the first of a tie
            found = _Split(gain, get(columns, lane), get(middles, lane))
            return _Split(*(lax.select(gain > best.gain + tolerance, *pair) for pair in zip(found, best, strict=True)))

        return loop(0, (count + width - 1) // width, try_block, best)

    none = _Split(jnp.array(-np.inf, residuals.dtype), jnp.zeros((), Index), jnp.zeros((), Index))
    if order is None:
        return among(lambda places: places, is_open * Index(d), none)

    def list_column(column: Array, state: tuple[Array, Any]) -> tuple[Array, Any]:
        return put(state[0], column, state[1]), state[1] + (get(order, number, column) == 0)

    drawn, n_drawn = loop(0, is_open * Index(d), list_column, (jnp.zeros(d, Index), _ZERO))

    def attempt(turn: Array, best: _Split) -> _Split:
        count = lax.select(turn == 0, n_drawn, (is_open & (best.middle == 0)) * Index(d))
        return among(lambda places: jnp.where(turn == 0, get(drawn, places), places), count, best)

    return loop(0, 2, attempt, none)


def _search(entries: Array, residuals: Array, columns: Array, node: _Node, min_leaf: Array) -> tuple[Array, Array]:
    """The gain and the middle of the best split in each of these columns. A tie goes to the lowest threshold."""
    n, tolerance = len(residuals), tie_tolerance(residuals.dtype)
    least, scale, rounding = min_leaf * (1 - tolerance), node.weight / node.squares, tolerance * node.weight

    def try_split(position: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        sums, previous, best, middles = state
        entry = get(entries, columns, jnp.full_like(columns, position))
        # Weights that differ by many powers of ten can make the difference round to 0, or below.
        left, right = sums[0], node.weight - sums[0]
        right = jnp.where(right > rounding, right, rounding)
        gain = scale * (sums[1:] * sums[1:]).sum(axis=0) / (left * right)
        is_allowed = ((entry ^ previous) >> row_bits(n) != 0) & (left >= least) & (right >= least)
        better = is_allowed & (gain > best + tolerance)
        sums += get(residuals, _row(entry, n)).T
        return sums, entry, jnp.where(better, gain, best), jnp.where(better, position, middles)

    sums, nowhere = jnp.zeros((residuals.shape[1], len(columns)), residuals.dtype), jnp.zeros_like(columns)
    start = sums, nowhere.astype(entries.dtype), jnp.full_like(sums[0], -jnp.inf), nowhere
    gains, middles = loop(node.start, node.end, try_split, start)[2:]
    return gains, middles


def _partition(
    entries: Array, into: Array, goes_right: Array, start: Any, middle: Array, end: Any, n_columns: Any
) -> Array:
    """Copy a run of at least the first `n_columns`, with the rows that go right moved to `middle` and beyond."""
    (d, n), width = entries.shape, _block_width(len(entries))

    def partition_block(block: Array, into: Array) -> Array:
        first = jnp.minimum(block * width, d - width)

        def move(position: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            into, rights = state
            entry = lax.dynamic_slice(entries, (first, position), (width, 1))[:, 0]
            right = get(goes_right, _row(entry, n)).astype(Index)
            places = jnp.where(right > 0, middle + rights, position - rights)
            for lane in range(width):
                into = put(into, entry[lane], first + lane, places[lane])
            return into, rights + right

        return loop(start, end, move, (into, jnp.zeros(width, Index)))[0]

    return loop(0, (n_columns + width - 1) // width, partition_block, into)


def _block_width(n_columns: int) -> int:
    """The fewest blocks, of one width, that cover them."""
    return math.ceil(n_columns / math.ceil(n_columns / _MOST_COLUMNS))


def _row(entry: Array, n: int) -> Array:
    return (entry & (2 ** row_bits(n) - 1)).astype(Index)
