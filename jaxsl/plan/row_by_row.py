"""Checks that a user's code predicts each row by itself.

Code that centres by the mean of the rows that it is given does not. Its predictions would depend on how jaxsl happens
to batch the test points, and would draw on held-out rows.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxsl.base import checked
from jaxsl.base.basis import as_basis
from jaxsl.base.composite import BehindSteps
from jaxsl.base.model import Model
from jaxsl.data.arrays import TrainingSet
from jaxsl.runtime.compiled import call_compiled
from jaxsl.runtime.pytrees import replace, runs_on_host, split
from jaxsl.runtime.users_code import is_builtin, users_code

_MOST_ROWS = 64
_passed: set[Hashable] = set()


def check_row_by_row(model: Any, dtype: str, data: TrainingSet, params: PyTree = None) -> None:
    """Raise if a bound model's prediction for a row of `data` changes with the rows beside it.

    `params` are its fit to `data`, if there is one already.
    """
    if runs_on_host(model) and isinstance(model, BehindSteps):  # the estimator cannot be traced, but the steps can
        model, params = replace(model, model=None), None
    if len(data.y) < 2 or runs_on_host(model) or not (names := users_code(model, "model")):
        return
    # The check takes a compilation, so one serves all models with the same code and flags, whatever their numbers.
    kind = split(jax.tree.map(lambda leaf: 0 if type(leaf) is int else leaf, model))[1]
    if kind in _passed:
        return
    if names == ["model.basis"] and is_builtin(type(model)):  # far quicker to compile than a fit
        together, apart = np.asarray(call_compiled(_of_basis, model.basis, data.x))
    elif isinstance(model, BehindSteps) and model.model is None:
        together, apart = np.asarray(call_compiled(_of_steps, model, data))
    else:
        together, apart = np.asarray(call_compiled(_of_model, model, dtype, data, params))
    size = np.abs(together).max(axis=0, initial=0, where=np.isfinite(together))  # of each column, as their units differ
    rounding = np.finfo(np.result_type(together, np.float32)).eps ** 0.4 * size
    if not np.isclose(together, apart, rtol=0, atol=rounding, equal_nan=True).all():
        raise ValueError(
            f"With {' or '.join(names)}, a row's prediction depends on the other rows that are predicted with it. "
            "apply, and any basis or kernel, must treat rows one by one. Compute a mean or a scale in train and keep "
            "it in the parameters, or use Pipeline(Standardize(), model)."
        )
    _passed.add(kind)


def _of_basis(basis: Any, x: Array) -> Array:
    basis = as_basis(basis)
    return _in_other_company(functools.partial(basis.columns, basis.draw(jax.random.key(0), x)), x)


def _of_steps(pipeline: BehindSteps, data: TrainingSet) -> Array:
    learnt, _ = pipeline.train_steps(jax.random.key(0), *data)
    return _in_other_company(functools.partial(pipeline.transform, learnt), data.x)


def _of_model(model: Model, dtype: str, data: TrainingSet, params: PyTree) -> Array:
    if params is None:
        params, _ = checked.train(model, dtype, jax.random.key(0), *data)
    return _in_other_company(functools.partial(checked.apply, model, dtype, params), data.x)


def _in_other_company(predict: Callable[[Array], Array], x: Float[Array, "n d"]) -> Float[Array, "2 rows ..."]:
    """The predictions for some rows, and again when every other row beside them gives way to a copy."""
    x = x[np.unique(np.linspace(0, len(x) - 1, _MOST_ROWS).astype(int))]
    is_even = np.arange(len(x)) % 2 == 0
    batches = jnp.stack([x, jnp.where(is_even[:, None], x, x[:1]), jnp.where(is_even[:, None], x[1:2], x)])
    together, even, odd = jax.lax.map(predict, batches)  # one program for all, so that they round alike
    return jnp.stack([together, jnp.where(is_even.reshape(-1, *[1] * (even.ndim - 1)), even, odd)])
