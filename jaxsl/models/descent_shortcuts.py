"""Faster descent: one run serves a grid of step limits, and SGD on resampled data reads shared rows."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from jaxsl.core.trees import join, split
from jaxsl.models.adopt import train_and_predict
from jaxsl.models.base import Model, Outcome, Setting, Shortcut
from jaxsl.solvers.descent import SGD, Descent, Draws, Objective
from jaxsl.solvers.status import Info


class _Stopped(eqx.Module):
    """A solver that returns one snapshot of a run. Under a `vmap` over `which` alone, the run is computed once."""

    solver: Descent
    limits: Int[Array, " limits"]
    which: Int[Array, ""]
    draws: Draws | None

    def minimise(self, objective: Objective, key: PRNGKeyArray) -> tuple[PyTree, Info]:
        stacks = self.solver.snapshots(objective._replace(draws=self.draws), key, self.limits)
        return jax.tree.map(lambda stack: stack[self.which], stacks)


class _Snapshots(Shortcut):
    runs: list[Array]
    """The traced leaves of the cells that differ in more than their limit, stacked."""
    skeleton: Hashable = eqx.field(static=True)
    n_runs: int
    run_of: Int[Array, " cells"]
    limits: Int[Array, " limits"]
    limit_of: Int[Array, " cells"]
    x_test: Float[Array, "points d"]
    loss: Callable[[Array, Array], Array]
    dtype: str
    pool: tuple[Any, Any, Any] | None
    """The shared `x`, `y` and, unless they are equal, weights."""

    @property
    def pooled(self) -> bool:
        return self.pool is not None

    def __call__(self, keys: PRNGKeyArray, x: Any, y: Any, weights: Array) -> Outcome:
        def one_set(key: PRNGKeyArray, x: Array, y: Array, weights: Array) -> tuple[Array, Array, Array]:
            data = (x, y, weights) if self.pool is None else (*self.pool[:2], weights)
            draws = None if self.pool is None else Draws(x, self.pool[2])

            def one_cell(leaves: list[Array], which: Array) -> tuple[Array, Array, Any]:
                model = join(leaves, self.skeleton)
                stopped = model.with_solver(_Stopped(model.descent, self.limits, which, draws))
                return train_and_predict(stopped, self.dtype, self.loss, key, data, self.x_test)

            every = jax.vmap(jax.vmap(one_cell, (None, 0)), (0, None), axis_size=self.n_runs)
            found = every(self.runs, jnp.arange(len(self.limits)))
            return jax.tree.map(lambda array: array[self.run_of, self.limit_of], found)

        return Outcome(*jax.vmap(one_set)(keys, x, y, weights), done=jnp.ones(len(keys), dtype=bool))


def descent_shortcuts(cells: Sequence[Model], setting: Setting) -> list[Shortcut]:
    limits, limit_of = np.unique([cell.descent.limit for cell in cells], return_inverse=True)
    model, pool = cells[0], None
    few_spare_rows = setting.pooled and not setting.folded and len(setting.x) <= 4 * setting.n_train
    if few_spare_rows and model.weights_repeat_rows and type(model.descent) is SGD:
        pool = setting.x, setting.y, setting.weights if np.ptp(setting.weights) else None
    if (len(limits) == 1 and pool is None) or setting.dtype is None:
        return []
    leaves, skeletons = zip(*(split(cell.with_limit(int(limits[-1]))) for cell in cells), strict=True)
    contents = [b"".join(np.asarray(leaf).tobytes() for leaf in own) for own in leaves]
    _, first, run_of = np.unique([contents.index(own) for own in contents], return_index=True, return_inverse=True)
    runs = [np.stack(values) for values in zip(*(leaves[cell] for cell in first), strict=True)]
    places = run_of, limits.astype(np.int32), limit_of
    fields: tuple[Any, ...] = runs, skeletons[0], len(first), *places, setting.x_test, setting.loss, setting.dtype
    return [_Snapshots(*fields, pool=pool)]
