"""The lasso and the elastic net under squared error: one path for each `l2` gives every `l1`.

The cells must have one basis that is not random, and one number as `l2`. It works from products of columns alone, so it
declines a training set whose active columns are ill-conditioned, or whose solutions miss the optimality conditions.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxsl.base.basis import as_basis
from jaxsl.base.fitter import Fits, Fitter, Survey
from jaxsl.base.training_sets import TrainingSets
from jaxsl.data.arrays import TrainingSet, weighted_mean
from jaxsl.learners.linear.dense_net import dense_nets
from jaxsl.learners.linear.lasso import design_of
from jaxsl.learners.linear.lasso_path import lasso_path, violation
from jaxsl.learners.linear.model import LinearModel
from jaxsl.learners.linear.quadratic import Quadratic, is_wide
from jaxsl.runtime.compiled import call_compiled
from jaxsl.runtime.devices import in_turn_on_cpu
from jaxsl.runtime.precision import condition_limit
from jaxsl.runtime.pytrees import replace, signature


class LassoPath(Fitter):
    name = "lasso_path"

    model: LinearModel
    l1: Float[Any, " l1"]
    """Descending."""
    l2: Float[Any, " l2"]
    place_of_cell: Int[Any, " cells"]
    """In the flattened table of `l2` by `l1`."""
    origin: Float[Any, " p"]
    test_columns: Float[Any, "points q"]
    """The constant, if the model has one, and the basis's columns less `origin`."""
    has_ridge: bool

    @property
    def readout(self) -> Array:
        return self.test_columns

    def __call__(self, sets: TrainingSets) -> Fits:
        return in_turn_on_cpu(self._fit_one, sets.keys, sets.arrays())

    def _fit_one(self, key: PRNGKeyArray, data: TrainingSet) -> Fits:
        x, y, weights = data
        frame, columns, costs, ridge = design_of(self.model, key, x, weights)
        level = weighted_mean(y, weights) * self.model.has_free_intercept
        y, rows = jnp.where(weights > 0, y - level, 0), columns.T * jnp.sqrt(weights)[None]
        matrix, b = rows if is_wide(*columns.shape) else rows @ rows.T, rows @ (jnp.sqrt(weights) * y)
        allowed = 1e-11 * jnp.sqrt(Quadratic(matrix, 0 * ridge).diagonal * (weights @ y**2))

        def path_for(l2: Array) -> tuple[Array, Array]:
            path = lasso_path(quadratic := Quadratic(matrix, l2 * ridge), b, costs, self.l1)
            theta = path.theta
            if quadratic.is_wide and self.has_ridge:
                theta = dense_nets(quadratic, b, costs, self.l1, path)
            missed = violation(theta, b[None] - quadratic.times(theta), jnp.outer(self.l1 / 2, costs))
            return theta, (missed <= allowed[None]).all() & (path.condition <= condition_limit(float))

        theta, accepted = in_turn_on_cpu(path_for, self.l2)
        theta = theta.reshape(-1, len(b))[self.place_of_cell]
        train_error = ((theta @ rows - (jnp.sqrt(weights) * y)[None]) ** 2).sum(axis=1) / weights.sum()
        extras = {"coef": theta[:, int(self.model.intercept) :]}
        if frame.centre is not None:
            theta = theta.at[:, 0].add(level + theta[:, 1:] @ (self.origin - frame.centre))
        return Fits(theta, train_error, jnp.zeros(len(theta), jnp.int32), accepted.all(), extras)


def lasso_fitters(models: Sequence[LinearModel], survey: Survey) -> list[Fitter]:
    model, basis = models[0], as_basis(models[0].basis)
    if basis.varies_by_fit or np.ndim(model.l2) or len({signature(one.basis) for one in models}) > 1:
        return []
    (l1, l1_of_cell), (l2, l2_of_cell) = (
        np.unique([float(getattr(one, name)) for one in models], return_inverse=True) for name in ("l1", "l2")
    )
    points = np.vstack([survey.x[np.argmax(survey.weights)], survey.x_test])
    columns = points if model.basis is None else np.asarray(call_compiled(basis, points))
    origin = columns[0] * model.has_free_intercept
    test_columns = np.pad(columns[1:] - origin, ((0, 0), (int(model.intercept), 0)), constant_values=1)
    places = (l2_of_cell + 1) * len(l1) - 1 - l1_of_cell
    return [
        LassoPath(replace(model, l1=1.0, l2=0.0), l1[::-1].copy(), l2, places, origin, test_columns, bool(l2.any()))
    ]
