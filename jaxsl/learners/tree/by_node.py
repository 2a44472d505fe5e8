"""Grows a tree on a CPU: node by node, in one kernel.

A node is a run of positions, the same in every column, and its rows are in ascending order there. Its best split comes
from running sums along the columns that it drew. Splitting it partitions each column's run and keeps the order, so
nothing is sorted again. A level reads its own layout, and writes that of the next.

A turn of a loop costs about as much as the work on one entry, so each turn serves a block of columns.
"""

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array

from jaxsl.learners.tree.kernel import Index, get, loop, one_kernel, put
from jaxsl.learners.tree.problem import Grown, Problem, row_bits, tie_tolerance
from jaxsl.runtime.effort import at_most

import os
_ZERO = Index(0)
_SB, _PB = int(os.environ.get("SB", 8)), int(os.environ.get("PB", 10))


class _Level(NamedTuple):
    entries: Array
    runs: Array
    n_nodes: Array
    grown: Grown
    residuals: Array
    goes_right: Array


class _Node(NamedTuple):
    start: Array
    end: Array
    weight: Array
    squares: Array


class _Split(NamedTuple):
    gain: Array
    column: Array
    middle: Array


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

    def next_level(state):
        depth, first, level = state
        visit = functools.partial(_visit, problem, depth, first, level)
        fresh = level._replace(entries=jnp.zeros_like(level.entries), runs=jnp.zeros_like(level.runs))
        return depth + 1, level.n_nodes, loop(first, level.n_nodes, visit, fresh)

    return lax.while_loop(lambda state: state[1] < state[2].n_nodes, next_level, (jnp.int32(0), _ZERO, root))[2].grown


def _visit(problem: Problem, depth: Array, first: Array, level: _Level, number: Array, new: _Level) -> _Level:
    d, n = problem.entries.shape
    entries = level.entries
    start, end = get(level.runs, number - first)

    def row_at(column, position):
        return _row(get(entries, column, position), n)

    anchor = get(problem.targets, row_at(_ZERO, start))

    def add_row(position, sums):
        row = row_at(_ZERO, position)
        weight, gap = get(problem.weights, row), get(problem.targets, row) - anchor
        return sums[0] + weight, sums[1] + weight * gap, sums[2] + weight * (gap * gap).sum()

    nothing = np.zeros((), anchor.dtype)
    total, shift, squares = loop(start, end, add_row, (nothing, jnp.zeros_like(anchor), nothing))
    shift = shift / total
    tolerance = tie_tolerance(anchor.dtype)
    is_open = (squares > 0) & (depth < problem.max_depth) & (total >= 2 * problem.min_leaf * (1 - 2 * tolerance))

    def centre(position, residuals):
        row = row_at(_ZERO, position)
        weight, gap = get(problem.weights, row), get(problem.targets, row) - anchor
        return put(residuals, jnp.concatenate([weight[None], weight * (gap - shift)]), row)

    node = _Node(start, lax.select(is_open, end, start), total, squares)
    residuals = loop(start, node.end, centre, new.residuals)
    _, column, middle = _best_split(problem, entries, residuals, number, node)
    splits = middle > 0

    def mark(position, goes_right):
        return put(goes_right, (position >= middle).astype(jnp.uint8), row_at(column, position))

    goes_right = loop(start, lax.select(splits, end, start), mark, new.goes_right)
    may_split_again = (depth + 1 < problem.max_depth) & (end - start > 2)
    n_columns = splits * lax.select(may_split_again, Index(d), Index(1))

    def record(_, table):
        beside = _row(lax.dynamic_slice(entries, (column, middle - 1), (1, 2))[0], n)
        return put(table, jnp.concatenate([column[None], new.n_nodes[None], beside]).astype(jnp.int32), number)

    def add_children(_, runs):
        children = jnp.stack([start, middle, middle, end]).reshape(2, 2)
        return lax.dynamic_update_slice(runs, children, (new.n_nodes - level.n_nodes, _ZERO))

    once = splits.astype(Index)
    return _Level(
        entries=_partition(entries, new.entries, goes_right, start, middle, end, n_columns),
        runs=loop(0, once, add_children, new.runs),
        n_nodes=new.n_nodes + 2 * once,
        grown=Grown(loop(0, once, record, new.grown.splits), put(new.grown.means, anchor + shift, number)),
        residuals=residuals,
        goes_right=goes_right,
    )


def _best_split(problem: Problem, entries: Array, residuals: Array, number: Array, node: _Node) -> _Split:
    d = len(entries)
    tolerance = tie_tolerance(residuals.dtype)
    is_open = node.end > node.start
    if problem.draw_order is None:
        columns, n_drawn, width = None, d, _block_width(d, _SB)
    else:
        def list_column(turn, state):
            columns, count = state
            return put(columns, turn, count), count + (get(problem.draw_order, number, turn) == 0)
        columns, n_drawn = loop(0, is_open * Index(d), list_column, (jnp.zeros(d, Index), _ZERO))
        width = _block_width(max(d // 3, 1), _SB)

    def try_block(state):
        first, best = state
        block = jnp.minimum(first + np.arange(width, dtype=Index), d - 1)
        if columns is not None:
            block = jnp.where(first < n_drawn, get(columns, jnp.minimum(block, n_drawn - 1)), first - n_drawn + np.arange(width, dtype=Index))
            block = jnp.minimum(block, d - 1)
        gains, middles = _search(entries, residuals, block, node, problem.min_leaf)
        if columns is not None:
            gains -= 2 * get(problem.draw_order, jnp.full_like(block, number), block).astype(gains.dtype)
        gain = gains.max()
        lane = jnp.where(gains >= gain - tolerance, np.arange(width, dtype=Index), width).min()
        found, better = _Split(gain, get(block, lane), get(middles, lane)), gain > best.gain + tolerance
        following = jnp.where(first < n_drawn, jnp.minimum(first + width, n_drawn), first + width)
        return following, _Split(*(lax.select(better, *pair) for pair in zip(found, best, strict=True)))

    def goes_on(state):
        first, best = state
        if columns is None:
            return is_open & (first < d)
        return is_open & (first < n_drawn + d) & ((first != n_drawn) | (best.middle == 0))

    with at_most(1):
        return lax.while_loop(goes_on, try_block, (_ZERO, _Split(np.array(-np.inf, residuals.dtype), _ZERO, _ZERO)))[1]


def _search(entries: Array, residuals: Array, columns: Array, node: _Node, min_leaf: Array) -> tuple[Array, Array]:
    n, tolerance = len(residuals), tie_tolerance(residuals.dtype)
    least, scale, rounding = min_leaf * (1 - tolerance), node.weight / node.squares, tolerance * node.weight

    def try_split(position, state):
        sums, previous, best, middles = state
        entry = get(entries, columns, jnp.full_like(columns, position))
        left = sums[0]
        right = node.weight - left
        right = jnp.where(right > rounding, right, rounding)
        gain = scale * (sums[1:] * sums[1:]).sum(axis=0) / (left * right)
        better = (gain > best + tolerance) & ((entry ^ previous) >> row_bits(n) != 0) & (left >= least) & (right >= least)
        return sums + get(residuals, _row(entry, n)).T, entry, jnp.where(better, gain, best), jnp.where(better, position, middles)

    sums, nowhere = jnp.zeros((residuals.shape[1], len(columns)), residuals.dtype), jnp.zeros_like(columns)
    start = sums, nowhere.astype(entries.dtype), jnp.full_like(sums[0], -jnp.inf), nowhere
    return loop(node.start, node.end, try_split, start)[2:]


def _partition(entries: Array, into: Array, goes_right: Array, start: Any, middle: Array, end: Any, n_columns: Any) -> Array:
    d, n = entries.shape
    width = _block_width(d, _PB)

    def partition_block(block, into):
        first = jnp.minimum(block * width, d - width)

        def move(position, state):
            into, rights = state
            entry = lax.dynamic_slice(entries, (first, position), (width, 1))[:, 0]
            right = get(goes_right, _row(entry, n)).astype(Index)
            places = jnp.where(right > 0, middle + rights, position - rights)
            for lane in range(width):
                into = put(into, entry[lane], first + lane, places[lane])
            return into, rights + right

        return loop(start, end, move, (into, jnp.zeros(width, Index)))[0]

    return loop(0, (n_columns + width - 1) // width, partition_block, into)


def _block_width(n_columns: int, most: int) -> int:
    return math.ceil(n_columns / math.ceil(n_columns / most))


def _row(entry: Array, n: int) -> Array:
    return (entry & (2 ** row_bits(n) - 1)).astype(Index)
