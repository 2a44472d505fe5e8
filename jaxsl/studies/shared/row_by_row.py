"""Checks that a user's code predicts each row by itself.

Code that centres by the mean of the rows that it is given does not. Its predictions would depend on how jaxsl happens
to batch the test points, and would draw on held-out rows.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxsl.core.compiled import call_compiled
from jaxsl.core.trees import runs_on_host
from jaxsl.core.users_code import users_code
from jaxsl.models import adopt
from jaxsl.models.base import Model

_MOST_ROWS = 64


def in_other_company(predict: Callable[[Array], Array], x: Float[Array, "n d"]) -> Float[Array, "2 rows ..."]:
    """The predictions for some rows, and again when every other row beside them is replaced by the first."""
    x = jnp.asarray(x)[np.unique(np.linspace(0, len(x) - 1, _MOST_ROWS).astype(int))]
    is_even = np.arange(len(x)) % 2 == 0
    batches = jnp.stack([x, jnp.where(is_even[:, None], x, x[:1]), jnp.where(is_even[:, None], x[:1], x)])
    together, even, odd = jax.lax.map(predict, batches)  # one program for all, so that they round alike
    return jnp.stack([together, jnp.where(is_even.reshape(-1, *[1] * (even.ndim - 1)), even, odd)])


def refuse_mixed_rows(names: Sequence[str], predictions: Any) -> None:
    """`predictions` come from `in_other_company`, and `names` are the user's functions in them."""
    together, apart = np.asarray(predictions)
    size = np.abs(together).max(axis=0, initial=0, where=np.isfinite(together))  # of each column, as their units differ
    rounding = np.finfo(np.result_type(together, np.float32)).eps ** 0.4 * size
    if not np.isclose(together, apart, rtol=0, atol=rounding, equal_nan=True).all():
        raise ValueError(
            f"With {' or '.join(names)}, a row's prediction depends on the other rows that are predicted with it. "
            "apply, and any basis or kernel, must treat rows one by one. Compute a mean or a scale in train and keep "
            "it in the parameters, or use Pipeline(Standardize(), model)."
        )


def check_fitted_model(model: Model, dtype: str, params: PyTree, x: np.ndarray) -> None:
    """On rows of its training set."""
    if not runs_on_host(model) and (names := users_code(model, "model")):
        refuse_mixed_rows(names, call_compiled(_predictions, model, dtype, params, x))


def _predictions(model: Model, dtype: str, params: PyTree, x: Array) -> Array:
    return in_other_company(functools.partial(adopt.apply, model, dtype, params), x)
