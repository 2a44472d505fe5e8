"""Refuses a subclass whose own `loss` or `penalty` the parent's exact solver would ignore."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsl.base.model import Model
from jaxsl.runtime.pytrees import is_traced
from jaxsl.runtime.users_code import is_builtin

_LEAST_ROWS = 64


def check_objective(model: Any, n_inputs: int) -> None:
    """Pass an objective that is a positive multiple of the parent's plus a constant, as it has the same minimum."""
    parent: Any = next(cls for cls in type(model).__mro__ if is_builtin(cls))
    own = [name for name in ("loss", "penalty") if getattr(type(model), name) is not getattr(parent, name)]
    solved_exactly = model.solver is None and type(model).train is parent.train is not Model.train
    if not own or not solved_exactly or is_traced(model):
        return
    with jax.ensure_compile_time_eval():
        terms = [_terms(cls, model, n_inputs) for cls in (type(model), parent)]
    if not is_traced(terms) and not _proportional(*map(np.asarray, terms)):
        raise ValueError(
            f"{type(model).__name__} defines its own {' and '.join(own)}, but solver=None minimises the objective of "
            f"{parent.__name__}. Set a solver, such as solver=GradientDescent(optimizer=optax.lbfgs())."
        )


def _terms(cls: Any, model: Any, n_inputs: int) -> Array:
    """Some losses and penalties by the methods of `cls`, with a column for each of several sizes of the parameters."""
    random, classes = np.random.default_rng(0), getattr(model, "n_classes", None) or 2
    n = max(_LEAST_ROWS, classes)
    start = model.init(jax.random.key(0), jnp.zeros((1, n_inputs)))
    y = np.arange(n) % classes if model.is_classifier else random.normal(size=n) * np.logspace(-2, 4, n)

    def at(size: float) -> Array:
        if model.is_classifier:  # with no probability so small that a guard against log(0) would show
            output = jax.nn.log_softmax(jnp.asarray(min(size, 2) * random.normal(size=(n, classes))))
        else:
            output = jnp.asarray(size * random.normal(size=n))
        slope, level = jax.tree.map(lambda a: jnp.asarray(size * random.normal(size=a.shape)), start[:2])
        penalty = cls.penalty(model, start._replace(slope=slope, level=level))
        return jnp.append(cls.loss(model, output, jnp.asarray(y)), penalty)

    return jnp.stack([at(size) for size in (0, 0.1, 1, 100, 1e5)], axis=1)


def _proportional(own: np.ndarray, parent: np.ndarray) -> bool:
    """Whether each row of `own` is a constant plus the row of `parent` times one positive factor."""
    if own.shape != parent.shape or not np.isfinite(own).all():
        return False
    rise, parents_rise = own - own[:, :1], parent - parent[:, :1]
    steepest = np.argmax(np.abs(parents_rise[:-1]))  # among the losses
    factor = rise.flat[steepest] / parents_rise.flat[steepest]
    allowed = np.finfo(own.dtype).eps ** 0.4 * (np.abs(own) + np.abs(own[:, :1]))
    return bool(factor > 0 and (np.abs(rise - factor * parents_rise) <= allowed).all())
