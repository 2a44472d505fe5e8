"""Newton's method with step halving, for any way of finding the step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

MAX_STEPS = 100


class Step(NamedTuple):
    change: Array
    promised: Float[Array, ""]
    """The fall in the objective, to first order."""
    found: Any = None
    """Anything else that the caller wants of the last step."""


class End(NamedTuple):
    theta: Array
    last: Step
    steps: Int[Array, ""]


def damped_newton(
    objective: Callable[[Array], Array], step_at: Callable[[Array], Step], start: Array, negligible: Array
) -> End:
    """Stops after a step that promised a `negligible` gain, or at `MAX_STEPS`. It cannot be differentiated."""

    def iterate(state: End) -> End:
        step, value = step_at(state.theta), objective(state.theta)

        def falls_short(share: Array) -> Array:
            enough = objective(state.theta + share * step.change) <= value - 1e-4 * share * step.promised + negligible
            return ~enough & (share > 1e-30)

        share = jax.lax.while_loop(falls_short, lambda share: share / 2, jnp.ones((), start.dtype))
        return End(state.theta + share * step.change, step, state.steps + 1)

    blank = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), jax.eval_shape(step_at, start))
    first = End(start, blank._replace(promised=blank.promised + jnp.inf), jnp.int32(0))
    return jax.lax.while_loop(
        lambda state: (state.last.promised > negligible) & (state.steps < MAX_STEPS), iterate, first
    )
