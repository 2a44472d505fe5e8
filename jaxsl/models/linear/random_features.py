"""A hidden layer that is drawn at random and never trained."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxsl.core.checks import check_real, check_whole, real, whole
from jaxsl.models.activations import Activation, as_activation
from jaxsl.models.linear.bases import MAX_COLUMNS, Basis


class RandomFeatures(Basis):
    """`activation(x @ w + b) / sqrt(count)` for `count` pairs `(w, b)`, drawn anew for each fit from the learner's key.

    Dividing by `sqrt(count)` gives `l2` the same meaning at every count.

    Args:
        activation: `"relu"`, `"tanh"`, `"sigmoid"`, `"gelu"`, `"cos"`, or a JAX function.
        scale: With `d` inputs, each entry of `w` is Gaussian with standard deviation `scale / sqrt(d)`.
        offset: `b` is Gaussian with this standard deviation.
    """

    count: int = eqx.field(converter=whole)
    activation: Activation = "relu"
    scale: float = eqx.field(default=1.0, converter=real)
    offset: float = eqx.field(default=1.0, converter=real)

    def __check_init__(self) -> None:
        check_whole("count", self.count, low=1, high=MAX_COLUMNS)
        check_real("scale", self.scale, low=0, strict=True)
        check_real("offset", self.offset, low=0)
        as_activation(self.activation)

    @property
    def varies_by_fit(self) -> bool:
        return True

    def n_columns(self, n_inputs: int) -> int:
        return self.count

    def draw(self, key: PRNGKeyArray, x: Float[Array, "n d"]) -> Float[Array, "count d+1"]:
        # One row per feature, so that a larger count keeps the features of a smaller one.
        return jax.random.normal(key, (self.count, x.shape[1] + 1), x.dtype)

    def columns(self, state: Float[Array, "count d+1"] | None, x: Float[Array, "n d"]) -> Float[Array, "n count"]:
        if state is None:
            raise ValueError("Random features need a draw: use basis.columns(basis.draw(key, x), x).")
        scale, offset = jnp.asarray(self.scale, x.dtype), jnp.asarray(self.offset, x.dtype)
        scores = x @ state[:, 1:].T * (scale / x.shape[1] ** 0.5) + offset * state[None, :, 0]
        return as_activation(self.activation)(scores) / self.count**0.5
