"""Activation functions, by name or the user's own."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.data.checks import check_choice

Activation = str | Callable[[Array], Array]

_NAMED = {"tanh": jnp.tanh, "relu": jax.nn.relu, "sigmoid": jax.nn.sigmoid, "gelu": jax.nn.gelu, "cos": jnp.cos}


def as_activation(activation: Activation) -> Callable[[Array], Array]:
    if callable(activation):
        return activation
    check_choice("Unless it is a function, activation", activation, _NAMED)
    return _NAMED[activation]
