"""A linear model's columns made orthonormal, which settles the conditioning and the rank for Newton's method."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxsl.learners.linear.model import Frame, LinearModel
from jaxsl.solvers.least_squares import orthonormaliser
from jaxsl.solvers.whitening import whitener


class Whitened(NamedTuple):
    design: Float[Array, "n r"]
    """Each column has a weighted mean square of 1, or is 0."""
    root: Float[Array, "m r"]
    strength: Float[Array, " m"]
    """The penalty is `sum(strength * (root @ theta)^2)`."""
    mix: Float[Array, "q r"]
    """From `theta` to the frame's `[level, *slope]`."""
    live: Bool[Array, " r"]
    """The columns that are not 0."""

    def lacks_rank(self, model: LinearModel) -> Bool[Array, ""]:
        return self.live.sum() < len(self.mix) - (0 if model.n_padding_columns is None else model.n_padding_columns)


def whitened(model: LinearModel, frame: Frame, x: Array, weights: Array) -> Whitened:
    dtype, n_padding = x.dtype, model.n_padding_columns
    columns = jnp.where(weights[:, None] > 0, model.columns(frame, x), 0)
    p, first = columns.shape[1], 0 if model.intercept else 1
    design = jnp.pad(columns, ((0, 0), (1, 0)), constant_values=1)[:, first:]
    coordinates = jax.tree.map(lambda m: m[first:, first:], model.coordinates_with_level(frame, p, dtype))
    to_user = coordinates.to_user
    l2 = jnp.asarray(model.l2, dtype)
    strength = jnp.concatenate([(l2.sum() * model.penalize_intercept)[None], jnp.broadcast_to(l2, p)])[first:]
    rounding = jnp.pad(model.centring_error(frame, p, dtype), (1, 0))[first:]
    if l2.ndim:  # all positive, so rank is no concern
        mix = whitener((design.T * weights[None]) @ design + (to_user.T * strength[None]) @ to_user)
        live = jnp.ones(len(mix), dtype=bool)
    elif model.has_free_intercept:  # centred columns are orthogonal to the constant
        mix, live = orthonormaliser(columns, weights, model.coordinates(frame, p, dtype), rounding[1:], n_padding)
        mix = jnp.pad(mix, ((1, 0), (1, 0))).at[0, 0].set(jax.lax.rsqrt(weights.sum()))
        live = jnp.pad(live, (1, 0), constant_values=True)
    else:
        mix, live = orthonormaliser(design, weights, coordinates, rounding, n_padding)
    mix = mix * jnp.sqrt(weights.sum())

    # Directions past the rank are columns of zeros; a penalty of their own keeps them at 0.
    root = jnp.concatenate([to_user @ mix, jnp.diag(~live)])
    strength = jnp.concatenate([strength, jnp.full(len(live), weights.sum())])
    return Whitened(design @ mix, root, strength, mix, live)
