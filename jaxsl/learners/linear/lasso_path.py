"""The exact lasso path: minimises `theta' G theta - 2 b' theta + l1 * sum(costs * |theta|)` for several `l1`.

As `l1` falls from infinity, the solution is linear in it until a coefficient leaves 0 or comes back to it (Osborne,
Presnell and Turlach, 2000; Efron and others, 2004). The path keeps an orthonormal basis of the active columns, and each
such event adds a vector to it or takes one away. An event takes one product with `X`; a wide `G` is never formed.
Zeros are exact, and a column that depends on the active ones never enters.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxsl.learners.linear.quadratic import Inverse, Quadratic
from jaxsl.runtime import devices
from jaxsl.runtime.effort import at_most

_ROWS_AT_ONCE = 16
_MOST_READ_WHOLE = 2**15  # entries of a basis


class Path(NamedTuple):
    theta: Float[Array, "m q"]
    reached: Bool[Array, " m"]
    """False from where the path had no slot for another active column, or ran out of steps."""
    inverse: Inverse
    """Of the block of `G` that is active at the least `l1`."""
    condition: Float[Array, ""]
    """The most that any active column's variance was inflated by the others, as it entered."""


class _State(NamedTuple):
    """An active column holds a slot. Long axes have a place for each of the `q` columns, and then for each slot."""

    basis: Float[Array, "slots width+slots"]
    """Each vector's products with the columns, and minus its coefficients on the slots. A free slot's row is 0.

    A wide problem keeps the vector's own entries in place of the products, as they are fewer.
    """
    lines: Float[Array, "2 q+slots"]
    """`lines[0] - l1 / 2 * lines[1]` is a column's product with the residuals, and a slot's coefficient."""
    unexplained: Float[Array, " q"]
    """The share of each column's sum of squares that lies outside the basis."""
    column: Int[Array, " slots"]
    signs: Float[Array, " slots"]
    """0 for a free slot."""
    least_pivot: Float[Array, ""]
    steps: Int[Array, ""]
    level: Float[Array, ""]
    """Half the `l1` of the next event."""
    place: Int[Array, ""]
    """Of the column that then enters, or of the slot that is freed."""


def lasso_path(quadratic: Quadratic, b: Float[Array, " q"], costs: Float[Array, " q"], l1: Float[Array, " m"]) -> Path:
    """A column that costs 0 is not penalised. The `l1` must descend, and be above 0."""
    q, n_slots, tolerance = len(b), quadratic.n_slots, jnp.finfo(b.dtype).eps ** 0.8
    scale = jnp.where(quadratic.diagonal > 0, jax.lax.rsqrt(quadratic.diagonal), 0)
    width, ridge = quadratic.matrix.shape[1], quadratic.ridge * scale**2
    costs, slots, places = costs * scale, jnp.arange(n_slots, dtype=jnp.int32), jnp.arange(q + n_slots, dtype=jnp.int32)

    def with_next_event(state: _State) -> _State:
        (value, slope), signs = state.lines[:, :q], state.signs
        closing = costs + jnp.sign(value) * slope  # how fast a column's product nears its bound, as l1 falls
        enters = jnp.where(costs == 0, jnp.inf, jnp.where(closing > tolerance * costs, jnp.abs(value) / closing, 0))
        value, slope = state.lines[:, q:]
        leaves = jnp.where((signs * value < 0) & (signs * slope < 0) & (costs[state.column] > 0), value / slope, 0)
        events = jnp.concatenate([jnp.where(state.unexplained > tolerance, enters, 0), leaves])
        level = jnp.minimum(events.max(), state.level)
        first = jnp.where(events >= level * (1 - tolerance), places, len(places) - 1).min()  # of those that tie
        return state._replace(level=level, place=first)

    def after_event(state: _State) -> _State:
        place, enters, free = state.place, state.place < q, state.signs == 0
        slot = jnp.where(enters, jnp.where(free, slots, n_slots).min(), place - q)
        column, used = jnp.where(enters, place, state.column[slot]), jnp.where(free, 0, slots + 1).max()

        # The basis gains or loses the part of the column that is orthogonal to the other active ones. `vector` has
        # its products with all columns. `pivot` is the column's unexplained share, or if it leaves, its inflation.
        column_of_slot, own = jnp.where(slots == slot, column, state.column), quadratic.matrix[column] * scale[column]
        if quadratic.is_wide:
            along = jnp.where(enters, state.basis @ jnp.pad(own, (0, n_slots)), state.basis[:, width + slot])
        else:
            along, own = state.basis[:, place], own * scale + ridge * (places[:q] == column)
        part = jnp.concatenate([own, -1.0 * (slots == slot)]) * enters - _combination(along, state.basis, used)
        vector = part
        if quadratic.is_wide:
            of_ridge = jnp.zeros_like(b).at[column_of_slot].add(part[width:], mode="promise_in_bounds") * ridge
            vector = jnp.concatenate([quadratic.matrix @ part[:width] * scale - of_ridge, part[width:]])
        pivot, sign = vector[place], jnp.where(state.lines[0, place] < 0, -1, 1).astype(b.dtype) * enters
        unit = part * jax.lax.rsqrt(jnp.abs(pivot))

        # To lose it, reflect the basis so that the slot's own row becomes that vector.
        cosines, turn = along * jax.lax.rsqrt(jnp.abs(pivot)), jnp.where(along[slot] < 0, -1, 1).astype(b.dtype)
        mirror = (turn * state.basis[slot] - unit) / (1 + jnp.abs(cosines[slot]))
        basis = _reflected(state.basis, cosines, mirror, places[: len(part)] != width + slot, used * ~enters)

        # The lines move along that vector, until the column's product is at its bound, or the coefficient is at 0.
        excess = state.lines[:, place] + jnp.stack([0, costs[column] * sign])
        lines = state.lines - (excess / pivot)[:, None] * vector[None]
        unexplained = state.unexplained - vector[:q] ** 2 / pivot
        return with_next_event(
            state._replace(
                basis=jax.lax.dynamic_update_index_in_dim(basis, unit * enters, slot, 0),
                lines=jnp.where((places == place)[None] & ~enters, 0, lines),
                unexplained=jnp.where(places[:q] == place, 0, unexplained),
                column=column_of_slot,
                signs=jnp.where(slots == slot, sign, state.signs),
                least_pivot=jnp.minimum(state.least_pivot, jnp.where(enters, pivot, 1)),
                steps=state.steps + 1,
            )
        )

    def down_to(state: _State, level: Array) -> tuple[_State, tuple[Array, ...]]:
        def goes_on(state: _State) -> Array:
            has_room = (state.place >= q) | (state.signs == 0).any()
            return (state.level > level) & has_room & (state.steps < 10 * n_slots + 50)

        with at_most(2 * n_slots // len(l1) + 1):
            state = jax.lax.while_loop(goes_on, after_event, state)
        coef = jnp.where(state.signs != 0, state.lines[0, q:] - level * state.lines[1, q:], 0)
        return state, (coef, state.column, state.level <= level)

    zeros, one = jnp.zeros(n_slots, b.dtype), jnp.ones((), b.dtype)
    start = _State(
        basis=jnp.zeros((n_slots + -n_slots % _ROWS_AT_ONCE, width + n_slots), b.dtype),
        lines=jnp.pad((b * scale)[None], ((0, 1), (0, n_slots))),
        unexplained=(scale > 0) * one,
        column=slots * 0,
        signs=zeros,
        least_pivot=one,
        steps=jnp.int32(0),
        level=one * jnp.inf,
        place=jnp.int32(0),
    )
    end, (coef, columns, reached) = jax.lax.scan(down_to, with_next_event(devices.gpu_barrier(start)), l1 / 2)

    def by_column(values: Array, columns: Array) -> Array:
        return jnp.zeros(q, b.dtype).at[columns].add(values) * scale

    factor = jax.vmap(by_column, (0, None))(end.basis[:n_slots, width:], end.column)
    inverse = Inverse(jnp.zeros_like(b), factor, one)
    return Path(jax.vmap(by_column)(coef, columns), reached, inverse, 1 / end.least_pivot)


def _over_used_rows(step: Callable[[Array, Any], Any], basis: Array, used: Array, state: Any) -> Any:
    """`step(block, state)` for each block of the basis's rows that has one in use."""
    with at_most(len(basis) // _ROWS_AT_ONCE):
        return jax.lax.fori_loop(jnp.int32(0), -(-used // _ROWS_AT_ONCE), step, state)


def _in_blocks(array: Array) -> Array:
    return array.reshape(-1, _ROWS_AT_ONCE, *array.shape[1:])


def _pick(blocks: Array, block: Array) -> Array:
    return jax.lax.dynamic_index_in_dim(blocks, block, keepdims=False, allow_negative_indices=False)


def _combination(shares: Array, basis: Array, used: Array) -> Array:
    """`shares @ basis`. A CPU reads only the rows in use. Each is picked by itself, so that no block is copied."""
    if not devices.on_cpu() or basis.size <= _MOST_READ_WHOLE:
        return shares @ basis

    def add(block: Array, total: Array) -> Array:
        rows = ([_pick(_in_blocks(array)[:, i], block) for array in (shares, basis)] for i in range(_ROWS_AT_ONCE))
        return total + sum(share * row for share, row in rows)

    return _over_used_rows(add, basis, used, jnp.zeros_like(basis[0]))


def _reflected(basis: Array, shares: Array, mirror: Array, kept: Array, used: Array) -> Array:
    """`(basis - outer(shares, mirror)) * kept`, unless `used` is 0. A CPU then does nothing, as at most events."""
    if not devices.on_cpu():
        return jnp.where(used > 0, (basis - jnp.outer(shares, mirror)) * kept[None], basis)

    def subtract(block: Array, basis: Array) -> Array:
        first, options = block * _ROWS_AT_ONCE, {"axis": 0, "allow_negative_indices": False}
        own, rows = (jax.lax.dynamic_slice_in_dim(a, first, _ROWS_AT_ONCE, **options) for a in (shares, basis))
        return jax.lax.dynamic_update_slice_in_dim(
            basis, (rows - jnp.outer(own, mirror)) * kept[None], first, **options
        )

    return _over_used_rows(subtract, basis, used, basis)


def violation(theta: Array, gradient: Array, bounds: Array) -> Array:
    """How far each column is from the optimality conditions. It takes `b - G theta` and `l1 / 2 * costs`."""
    return jnp.where(
        theta == 0, jnp.maximum(jnp.abs(gradient) - bounds, 0), jnp.abs(gradient - bounds * jnp.sign(theta))
    )
