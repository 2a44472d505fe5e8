"""The fitter that ends every chain: each model's own `train` and `apply`, under `vmap`. It declines nothing."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxsl.base import checked
from jaxsl.base.checked import train_and_predict
from jaxsl.base.composite import estimates_of
from jaxsl.base.fitter import Fits, Fitter, Survey
from jaxsl.base.label_noise import integrated
from jaxsl.base.model import Model
from jaxsl.base.training_sets import TrainingSets
from jaxsl.data.arrays import TrainingSet
from jaxsl.runtime.pytrees import Stack


class Plain(Fitter):
    name = "plain"

    models: Stack
    x_test: Float[Any, "points d"]
    loss: Callable[[Array, Array], Array]
    dtype: str
    heeds_weights: bool
    extra: str | None
    noise_sd: Any

    def __init__(self, models: Sequence[Model], survey: Survey) -> None:
        self.models, self.heeds_weights = Stack(models), bool(models[0].heeds_weights)
        self.x_test, self.loss, self.dtype = survey.x_test, survey.loss, survey.dtype
        self.extra, self.noise_sd = survey.extra, survey.noise_sd

    def __call__(self, sets: TrainingSets) -> Fits:
        fit = {None: self._predictions, "coefficients": self._coefficients, "noise": self._integrated}[self.extra]

        def fit_one(key: PRNGKeyArray, data: TrainingSet, x_test: Array) -> tuple[Any, ...]:
            return self.models.map(lambda model: fit(model, key, data, x_test))

        predictions, train_error, status, extras = sets.map(fit_one, self.x_test, may_pad=self.heeds_weights)
        return Fits(predictions, train_error, status, jnp.ones(len(status), dtype=bool), extras)

    def _predictions(self, model: Model, key: PRNGKeyArray, data: TrainingSet, x_test: Array) -> tuple[Any, ...]:
        return *train_and_predict(model, self.dtype, self.loss, key, data, x_test), {}

    def _coefficients(self, model: Model, key: PRNGKeyArray, data: TrainingSet, x_test: Array) -> tuple[Any, ...]:
        params, info = checked.train(model, self.dtype, key, *data)
        return None, jnp.nan, info.status, estimates_of(model, params, *data)

    def _integrated(self, model: Model, key: PRNGKeyArray, data: TrainingSet, x_test: Array) -> tuple[Any, ...]:
        def predict(y: Array) -> tuple[Array, Any]:
            params, info = checked.train(model, self.dtype, key, data.x, y, data.weights)
            return jnp.concatenate([checked.apply(model, self.dtype, params, x) for x in (data.x, x_test)]), info.status

        found, status = integrated(predict, data, self.noise_sd)
        return found.mean, found.train_error, status, {"noise_variance": found.variance}
