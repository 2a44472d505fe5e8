"""The exact lasso path: minimises `theta' G theta - 2 b' theta + l1 * sum(costs * |theta|)` for several `l1`.

As `l1` falls from infinity, the solution is linear in it until a coefficient leaves 0 or comes back to it (Osborne,
Presnell and Turlach, 2000; Efron and others, 2004). Each such event is one sweep of `G`, which keeps the inverse of the
active block up to date. Zeros are exact, and a column that depends on the active ones never enters.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxsl.runtime.effort import at_most


class Path(NamedTuple):
    theta: Float[Array, "m q"]
    inverse: Float[Array, "q q"]
    """Of the block of `G` that is active at the least `l1`, with zeros elsewhere."""
    condition: Float[Array, ""]
    """The most that any active column's variance was inflated by the others, as it entered."""
    finished: Bool[Array, ""]


class _State(NamedTuple):
    swept: Float[Array, "q q"]
    lines: Float[Array, "2 q"]
    """`lines[0] - l1 / 2 * lines[1]` is an active column's coefficient, and another's product with the residuals."""
    signs: Float[Array, " q"]
    """0 for a column that is not active."""
    reached: Float[Array, ""]
    """Half the `l1` of the last event."""
    theta: Float[Array, "m q"]
    least_pivot: Float[Array, ""]
    steps: Int[Array, ""]


def lasso_path(
    gram: Float[Array, "q q"], b: Float[Array, " q"], costs: Float[Array, " q"], l1: Float[Array, " m"]
) -> Path:
    """A column that costs 0 is not penalised. Every `l1` must be above 0."""
    q, tolerance, halves = len(b), jnp.finfo(b.dtype).eps ** 0.8, l1 / 2
    scale = jnp.where(jnp.diagonal(gram) > 0, jax.lax.rsqrt(jnp.diagonal(gram)), 0)
    costs, most_steps = costs * scale, 10 * q + 50

    def next_event(state: _State) -> _State:
        (value, slope), active, pivots = state.lines, state.signs != 0, jnp.diagonal(state.swept)
        closing = costs + jnp.sign(value) * slope  # how fast a column's product nears its bound, as l1 falls
        enters = jnp.where(costs == 0, jnp.inf, jnp.where(closing > tolerance * costs, jnp.abs(value) / closing, 0))
        leaves = jnp.where((state.signs * value < 0) & (state.signs * slope < 0) & (costs > 0), value / slope, 0)
        events = jnp.minimum(jnp.where(active, leaves, jnp.where(pivots > tolerance, enters, 0)), state.reached)
        k = jnp.argmax(events >= events.max() * (1 - tolerance))  # of columns that tie, the first
        reached, is_k = events[k], jnp.arange(q) == k

        on_line = jnp.where(active[None], value[None] - halves[:, None] * slope[None], 0)
        theta = jnp.where((halves < state.reached)[:, None], on_line, state.theta)

        goes_on, row = reached > halves.min(), state.swept[k]
        old_sign, turn = state.signs[k], jnp.where(active[k], -1, 1).astype(b.dtype)
        new_sign = jnp.where(active[k], 0, jnp.where(value[k] < 0, -1, 1)).astype(b.dtype)
        inverse = jnp.where(goes_on, 1 / row[k], 0)
        own = jnp.where(is_k, -inverse, turn * row * inverse)
        swept = state.swept - (row * inverse)[:, None] * row[None]
        swept = jnp.where(goes_on & is_k[:, None], own[None], jnp.where(goes_on & is_k[None], own[:, None], swept))
        # The lines are two more rows of the matrix. The second gains the column's signed cost, or gives it back.
        at_k = state.lines[:, k].at[1].add(costs[k] * new_sign)
        swept_at_k = (turn * at_k * inverse).at[1].add(-costs[k] * old_sign)
        lines = jnp.where(is_k[None], swept_at_k[:, None], state.lines - at_k[:, None] * (row * inverse)[None])
        return _State(
            swept,
            lines,
            jnp.where(goes_on & is_k, new_sign, state.signs),
            reached,
            theta,
            jnp.minimum(state.least_pivot, jnp.where(goes_on & ~active[k], row[k], 1)),
            state.steps + 1,
        )

    zeros, one = jnp.zeros(q, b.dtype), jnp.ones((), b.dtype)
    unit = gram * scale[:, None] * scale[None]
    start = _State(
        unit, jnp.stack([b * scale, zeros]), zeros, one * jnp.inf, jnp.zeros((len(l1), q), b.dtype), one, jnp.int32(0)
    )
    with at_most(2 * q):
        end = jax.lax.while_loop(lambda s: (s.reached > halves.min()) & (s.steps < most_steps), next_event, start)
    active_scale = scale * (end.signs != 0)
    inverse = -end.swept * active_scale[:, None] * active_scale[None]
    return Path(end.theta * scale[None], inverse, 1 / end.least_pivot, end.reached <= halves.min())


def violation(theta: Array, gradient: Array, bounds: Array) -> Array:
    """How far each column is from the optimality conditions. It takes `b - G theta` and `l1 / 2 * costs`."""
    return jnp.where(
        theta == 0, jnp.maximum(jnp.abs(gradient) - bounds, 0), jnp.abs(gradient - bounds * jnp.sign(theta))
    )
