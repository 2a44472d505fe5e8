"""Tells a descent that has arrived from one that is only being held back.

In plain descent, a short step means a small gradient. Under a schedule or another optimiser, it may only mean that the
rate is near 0 just now, that momentum is turning, or that an update was skipped. Then the gradient itself must confirm
that there is nowhere left to go.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

_SLOWING = 100
"""A decaying rate is meant to shorten the steps. It may account for this factor, and the gradient for the rest."""
_FLATTENING = 100
"""The least factor by which the gradient must fall. In a slow warm-up, no step has yet been long enough to judge by."""
_STEEPEST_AT_REST = 1000
"""The largest gradient to accept, in multiples of `tol`. If the columns differ in scale, the gradient can fall a long
way along the steep directions alone, so its fall does not suffice."""


class Pace(NamedTuple):
    """The largest norms so far. Their ratio is how far the optimiser moves, per unit of gradient, at full speed."""

    longest_step: Float[Array, ""]
    steepest_slope: Float[Array, ""]

    def including(self, moved: Array, slope: Array) -> "Pace":
        return Pace(*(jnp.maximum(old, new.astype(old.dtype)) for old, new in zip(self, (moved, slope), strict=True)))

    def confirms(self, moved: Array, slope: Array, tol: Any, size: Array) -> Array:
        """Whether a gradient of norm `slope` explains why a step was short. `size` is the norm of the parameters."""
        eps = jnp.finfo(slope.dtype).eps
        short = jnp.maximum(tol, eps * size)  # a shorter step is lost in rounding, at any rate
        allowed = jnp.where(moved > 0, _SLOWING, 1) * short  # a pause is no decay, so it gets no allowance
        fallen = slope / self.steepest_slope
        flat_from_the_start = slope <= jnp.minimum(tol, 100 * eps)
        flat = (fallen < 1 / _FLATTENING) & (slope < _STEEPEST_AT_REST * short)
        return (flat & (fallen * self.longest_step < allowed)) | flat_from_the_start
