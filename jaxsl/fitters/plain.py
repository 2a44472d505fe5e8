"""The fitter that ends every chain: each model's own `train` and `apply`, under `vmap`. It declines nothing."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxsl.core.stacks import Stack
from jaxsl.fitters.base import Fits, Fitter, Survey
from jaxsl.fitters.training_sets import TrainingSets
from jaxsl.models.adopt import train_and_predict
from jaxsl.models.base import Model
from jaxsl.sources.base import TrainingSet


class Plain(Fitter):
    name = "plain"

    models: Stack
    x_test: Float[Any, "points d"]
    loss: Callable[[Array, Array], Array]
    dtype: str
    heeds_weights: bool

    def __init__(self, models: Sequence[Model], survey: Survey) -> None:
        self.models, self.heeds_weights = Stack(models), bool(models[0].heeds_weights)
        self.x_test, self.loss, self.dtype = survey.x_test, survey.loss, survey.dtype

    def __call__(self, sets: TrainingSets) -> Fits:
        def fit_one(key: PRNGKeyArray, data: TrainingSet, x_test: Array) -> tuple[Array, Array, Array]:
            return self.models.map(lambda model: train_and_predict(model, self.dtype, self.loss, key, data, x_test))

        predictions, train_error, status = sets.map(fit_one, self.x_test, may_pad=self.heeds_weights)
        return Fits(predictions, train_error, status, accepted=jnp.ones(len(status), dtype=bool))
