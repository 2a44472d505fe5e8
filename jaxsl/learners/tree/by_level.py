"""Grows trees on a GPU: level by level and many at once, in operations on whole arrays.

Each column's rows are sorted once. At every level they lie node by node, still sorted within each node, so all columns
share one layout: a node is a run of positions, and is known by its `start`. A level takes two passes over the
positions. One tries every split, from running sums. The other deals the rows out to the children, and drops those of
leaves, so deep levels cost little.

Arrays have the trees on their last axis, or just before an axis of targets.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float, Int

from jaxsl.learners.tree.problem import Grown, Problem, row_bits, tie_tolerance
from jaxsl.runtime.effort import at_most

_STEP = 2**22  # entries per step of a pass
_IN_BOUNDS: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def grow_by_level(problem: Problem) -> Grown:
    """One tree. Those of a `vmap` grow together."""
    return Grown(*(array[0] for array in _grow_many(jax.tree.map(lambda array: array[None], problem))))


@custom_vmap
def _grow_many(problems: Problem) -> tuple[Int[Array, "trees nodes 4"], Float[Array, "trees nodes K"]]:
    """The problems have the trees on their first axis. Under `vmap`, each pass would run to the end of the rows."""
    problems = problems._replace(entries=problems.entries.swapaxes(1, 2))
    splits, means = _Growth(jax.tree.map(lambda array: jnp.moveaxis(array, 0, -1), problems)).run()
    return splits.swapaxes(0, 1), means.swapaxes(0, 1)


@_grow_many.def_vmap
def _grow_many_vmap(size: int, batched: list[Problem], problems: Problem) -> tuple[Any, Any]:
    def merged(array: Array, is_batched: bool) -> Array:
        array = array if is_batched else jnp.broadcast_to(array, (size, *array.shape))
        return array.reshape(-1, *array.shape[2:])

    found = _grow_many(jax.tree.map(merged, problems, batched[0]))
    return jax.tree.map(lambda array: array.reshape(size, -1, *array.shape[1:]), found), (True, True)


class _Level(NamedTuple):
    depth: Int[Array, ""]
    entries: Array
    """`(positions, d, trees)`."""
    start_of_row: Int[Array, "n trees"]
    """Of the row's node. A row that is in no open node has the last position, which takes whatever is not wanted."""
    n_rows: Int[Array, " trees"]
    """In open nodes."""
    first_node: Int[Array, " trees"]
    splits: Int[Array, "nodes trees 4"]
    """The column, the left child, and the rows on either side of the threshold."""
    means: Float[Array, "nodes trees K"]


class _Growth:
    """Of the trees that grow together. The `entries` of their problem are `(n, d, trees)`."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.targets = problem, problem.targets.swapaxes(1, 2)
        self.n, self.d, self.n_trees = problem.entries.shape
        step = _STEP // (self.d * self.n_trees)
        self.step = min(max(step, 1), self.n)
        self.spare = math.ceil(self.n / self.step) * self.step
        self.positions = jnp.arange(self.spare + 1, dtype=jnp.int32)[:, None]
        self.tolerance = tie_tolerance(problem.weights.dtype)

    def run(self) -> tuple[Array, Array]:
        present, zeros = self.problem.weights > 0, jnp.zeros((self.spare + 1, self.n_trees), jnp.int32)
        start_of_row = jnp.where(present, 0, self.spare).astype(jnp.int32)
        entries = jnp.pad(self.problem.entries, ((0, self.spare + 1 - self.n), (0, 0), (0, 0)))
        everything = jnp.where(self.positions < self.n, zeros, self.spare)
        root = _Level(
            depth=jnp.int32(0),
            entries=self._deal(entries, everything, 2 * start_of_row + ~present, self.n),
            start_of_row=start_of_row,
            n_rows=present.sum(axis=0, dtype=jnp.int32),
            first_node=zeros[0],
            splits=jnp.zeros((2 * self.n, self.n_trees, 4), jnp.int32),
            means=jnp.zeros((2 * self.n, *self.targets.shape[1:]), self.targets.dtype),
        )
        return jax.lax.while_loop(lambda level: level.n_rows.any(), self._next_level, root)[-2:]

    def _next_level(self, level: _Level) -> _Level:
        entries, positions, spare = level.entries, self.positions, self.spare
        first_rows = self._row(entries[:, 0])
        start = jnp.where(positions < level.n_rows[None], self._take(level.start_of_row, first_rows), spare)
        starts_node = (start == positions) & (positions < spare)
        node = level.first_node[None] + jnp.cumsum(starts_node, axis=0, dtype=jnp.int32) - 1

        # Measured from one of the node's own targets, those of a pure node are exactly 0.
        anchor, weights = self._take(self.targets, first_rows), self.problem.weights[..., None]
        gaps = self.targets - self._take(anchor, level.start_of_row)
        terms = jnp.ones_like(weights), weights, weights * (gaps**2).sum(axis=-1, keepdims=True), weights * gaps
        zeros = jnp.zeros((spare + 1, self.n_trees, 3 + gaps.shape[-1]), gaps.dtype)
        sums = self._put(zeros, level.start_of_row, jnp.concatenate(terms, axis=-1), "add")
        size, total, squares, shift = (
            sums[..., 0].astype(jnp.int32),
            sums[..., 1],
            sums[..., 2],
            sums[..., 3:] / sums[..., 1:2],
        )
        is_open = starts_node & (squares > 0) & (level.depth < self.problem.max_depth)[None]
        residuals = jnp.concatenate([weights, weights * (gaps - self._take(shift, level.start_of_row))], axis=-1)
        facts = self._take(jnp.stack([jnp.where(is_open, total, 0), total / squares], axis=-1), start)

        reach = jnp.where(is_open, positions + size, 0).max()
        gain, column = self._try_splits(entries, start, node, residuals, facts, reach)
        best_gain = self._put(jnp.full_like(gain, -jnp.inf), start, gain, "max")
        never = self.d * (spare + 1)  # ties go to the first column, and then to the lowest threshold
        is_best = (gain > -jnp.inf) & (gain >= self._take(best_gain, start) - self.tolerance)
        choices = jnp.where(is_best, column * (spare + 1) + positions, never)
        choice = self._put(jnp.full_like(choices, never), start, choices, "min")
        splits = is_open & (choice < never)
        column, last_left = jnp.divmod(jnp.where(splits, choice, 0), spare + 1)

        added = jnp.stack([splits * size, 2 * splits.astype(jnp.int32)], axis=-1)
        new_start, children = jnp.moveaxis(jnp.cumsum(added, axis=0, dtype=jnp.int32) - added, -1, 0)
        first_child = level.first_node + starts_node.sum(axis=0, dtype=jnp.int32)
        beside = [self._row_at(entries, last_left + i, column) for i in (0, 1)]
        record = jnp.stack([column, splits * (first_child[None] + children), *beside], axis=-1)
        recorded = jnp.where(starts_node, node, 2 * self.n - 1)

        by_node = column, last_left, jnp.where(splits, new_start, spare), last_left + 1 - positions
        column, last_left, new_start, n_left = jnp.moveaxis(self._take(jnp.stack(by_node, axis=-1), start), -1, 0)
        goes_right = positions > last_left
        fates = 2 * jnp.where(new_start < spare, new_start + goes_right * n_left, spare) + goes_right
        rows = jnp.where(start < spare, self._row_at(entries, positions, column), self.n)
        fate_of_row = self._put(jnp.full((self.n + 1, self.n_trees), 2 * spare, jnp.int32), rows, fates, "set")[:-1]
        return _Level(
            depth=level.depth + 1,
            entries=self._deal(entries, start, fate_of_row, jnp.where(splits, positions + size, 0).max()),
            start_of_row=fate_of_row >> 1,
            n_rows=added[..., 0].sum(axis=0, dtype=jnp.int32),
            first_node=first_child,
            splits=self._put(level.splits, recorded, record, "set"),
            means=self._put(level.means, recorded, anchor + shift, "set"),
        )

    def _try_splits(
        self, entries: Array, start: Array, node: Array, residuals: Array, facts: Array, reach: Array
    ) -> tuple[Float[Array, "positions trees"], Int[Array, "positions trees"]]:
        """The best split after each position: its gain as a share of the node's squares, or -inf, and its column."""
        least, bits = (self.problem.min_leaf * (1 - self.tolerance))[None, None], row_bits(self.n)
        numbers, order = jnp.arange(self.d, dtype=jnp.int32)[None, :, None], self.problem.draw_order

        def step(block: Callable[..., Array], at: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            carried, gains, columns = state
            own, following = block(entries), block(entries, 1)
            starts_node = block(start) == block(self.positions)
            sums = _running_sums(self._take(residuals, self._row(own)), starts_node[:, None, :, None], carried)
            total, scale = jnp.moveaxis(block(facts)[:, None], -1, 0)
            # Weights that differ by many powers of ten can make the difference round to 0, or below.
            left, right = sums[..., 0], jnp.maximum(total - sums[..., 0], self.tolerance * total)
            valid = (own >> bits != following >> bits) & (block(start, 1) == block(start))[:, None]
            valid &= (left >= least) & (right >= least)
            gain = scale * sum(sums[..., k] ** 2 for k in range(1, sums.shape[-1])) / (left * right)
            if order is not None:
                # A gain is at most 1, so this puts a column that was drawn later behind every earlier one.
                places = jnp.clip(block(node), 0)[:, None] * self.d + numbers
                gain -= 2 * self._take(order.reshape(-1, self.n_trees), places).astype(gain.dtype)
            gain = jnp.where(valid, gain, -jnp.inf)
            best = gain.max(axis=1)
            column = jnp.where(gain >= best[:, None] - self.tolerance, numbers, self.d).min(axis=1)
            update = jax.lax.dynamic_update_slice_in_dim
            return sums[-1], update(gains, best, at, 0), update(columns, column, at, 0)

        carried = jnp.zeros((self.d, self.n_trees, residuals.shape[-1]), residuals.dtype)
        no_gains = jnp.full(start.shape, -jnp.inf, residuals.dtype)
        return self._pass(step, reach, (carried, no_gains, jnp.zeros_like(start)))[1:]

    def _deal(self, entries: Array, start: Array, fate_of_row: Array, reach: Any) -> Array:
        """The next layout. A row's fate is twice the start of its child, plus 1 if that is the right one."""

        def step(block: Callable[..., Array], _at: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            carried, dealt = state
            own, offset = block(entries), (block(self.positions) - block(start))[:, None]
            fate = self._take(fate_of_row, self._row(own))
            rights = _running_sums(fate & 1, offset == 0, carried)
            place = (fate >> 1) + jnp.where(fate & 1, rights - 1, offset - rights)
            place = jnp.where(block(start)[:, None] < self.spare, jnp.minimum(place, self.spare), self.spare)
            flat = self._put(
                dealt.reshape(-1, own[0].size), place.reshape(self.step, -1), own.reshape(self.step, -1), "set"
            )
            return rights[-1], flat.reshape(dealt.shape)

        return self._pass(step, reach, (jnp.zeros((self.d, self.n_trees), jnp.int32), jnp.zeros_like(entries)))[1]

    def _pass(self, step: Callable[..., Any], reach: Any, state: Any) -> Any:
        """`step` for each block of positions below `reach`."""

        def turn(i: Array, state: Any) -> Any:
            def block(array: Array, ahead: int = 0) -> Array:
                return jax.lax.dynamic_slice_in_dim(array, i * self.step + ahead, self.step)

            return step(block, i * self.step, state)

        with at_most(self.spare // self.step):
            return jax.lax.fori_loop(jnp.int32(0), jnp.asarray(-(-reach // self.step), jnp.int32), turn, state)

    def _row(self, entries: Array) -> Array:
        return (entries & (2 ** row_bits(self.n) - 1)).astype(jnp.int32)

    def _row_at(self, entries: Array, position: Array, column: Array) -> Array:
        return self._row(self._take(entries.reshape(-1, self.n_trees), position * self.d + column))

    @staticmethod
    def _take(table: Array, index: Array) -> Array:
        """`table[index[..., t], t]` for each `t`. One flat gather is several times faster than a batched one."""
        return table.reshape(-1, *table.shape[2:]).at[_flat(index, table)].get(**_IN_BOUNDS)

    @staticmethod
    def _put(table: Array, index: Array, values: Array, how: str) -> Array:
        places = table.reshape(-1, *table.shape[2:]).at[_flat(index, table).reshape(-1)]
        return getattr(places, how)(values.reshape(-1, *table.shape[2:]), **_IN_BOUNDS).reshape(table.shape)


def _flat(index: Array, table: Array) -> Array:
    lanes, whole = table.shape[1], jnp.int32 if table.size < 2**31 else jnp.int64
    return index.astype(whole) * lanes + jax.lax.broadcasted_iota(whole, index.shape, index.ndim - 1)


def _running_sums(values: Array, restarts: Array, carried: Array) -> Array:
    """Along the first axis, going on from `carried`. Differences of one long sum would mix the nodes' rounding."""

    def join(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
        return jnp.where(second[1], second[0], first[0] + second[0]), first[1] | second[1]

    sums, restarted = jax.lax.associative_scan(join, (values, restarts))
    return jnp.where(restarted, sums, sums + carried[None])
