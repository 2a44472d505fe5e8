"""The base of the fast paths that read every cell's predictions from one fit to each training set."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxsl.core.arrays import mean_loss
from jaxsl.fitters.base import Fits, Fitter, Survey
from jaxsl.fitters.training_sets import TrainingSets
from jaxsl.sources.base import TrainingSet


class Cells(NamedTuple):
    """Of one training set."""

    outputs: Float[Array, "cells points *K"]
    status: Int[Array, "*#cells"]
    accepted: Bool[Array, ""] | bool = True
    diversity: Float[Array, "cells points"] | None = None


class OneFit(Fitter):
    x_test: Float[Any, "points d"] | None
    """`None` if the test points are the rows of the `pool`."""
    pool: tuple[Any, Any] | None
    """`x` and `y`, if the training sets are taken as weights on these rows."""
    loss: Callable[[Array, Array], Array]
    may_pad: bool

    @abc.abstractmethod
    def fit_cells(self, key: PRNGKeyArray, data: TrainingSet, points: Float[Array, "points d"]) -> Cells:
        """The `points` are the training rows, and then any test points."""

    def __call__(self, sets: TrainingSets) -> Fits:
        if (pool := self.pool) is None:
            return sets.map(self._fit_one, self.x_test, self.may_pad)
        return jax.vmap(lambda key, weights: self._fit_one(key, TrainingSet(*pool, weights), self.x_test))(
            sets.keys, sets.pool_weights()
        )

    def _fit_one(self, key: PRNGKeyArray, data: TrainingSet, x_test: Array | None) -> Fits:
        n = len(data.y)
        found = self.fit_cells(key, data, data.x if x_test is None else jnp.concatenate([data.x, x_test]))
        tested = slice(0 if x_test is None else n, None)
        errors = jax.vmap(lambda fitted: mean_loss(self.loss(fitted, data.y), data.weights))(found.outputs[:, :n])
        extras = {} if found.diversity is None else {"diversity": found.diversity[:, tested]}
        status = jnp.broadcast_to(found.status, errors.shape)
        return Fits(found.outputs[:, tested], errors, status, jnp.asarray(found.accepted), extras)


def fields_for(survey: Survey, pooled: bool = False, may_pad: bool = True) -> dict[str, Any]:
    """Those of `OneFit`. Only a model to which a weight of 2 is the row twice may be `pooled`."""
    x_test = None if pooled and survey.x_test is survey.x else survey.x_test
    return dict(x_test=x_test, pool=(survey.x, survey.y) if pooled else None, loss=survey.loss, may_pad=may_pad)
