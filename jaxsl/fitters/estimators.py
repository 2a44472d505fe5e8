"""scikit-learn's estimators, fitted on the host through joblib, one clone for each training set and cell.

It applies to every estimator, declines nothing, and is the only way to fit one.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxsl.core.arrays import mean_loss
from jaxsl.core.compiled import call_compiled
from jaxsl.core.trees import OnHost
from jaxsl.fitters.base import Fits, Fitter, Survey
from jaxsl.fitters.table import fast_path
from jaxsl.fitters.training_sets import TrainingSets
from jaxsl.models.estimator import Estimator
from jaxsl.models.estimator_fit import fit_and_predict
from jaxsl.solvers.status import Status


class HostFits(Fitter, OnHost):
    name = "scikit-learn"

    estimators: list[Any]
    survey: Survey
    probabilities: bool

    def __call__(self, sets: TrainingSets) -> Fits:
        import joblib
        from sklearn import get_config

        seeds, (x, y, weights) = jax.device_get((jax.random.key_data(sets.keys), sets.arrays()))
        x, x_test = (np.asarray(points, self.survey.dtype) for points in (x, self.survey.x_test))
        classes = None if self.survey.classes is None else np.array(self.survey.classes)
        config = get_config()  # it belongs to this thread, so a worker would not see it
        fits: Any = joblib.Parallel()(
            joblib.delayed(fit_and_predict)(estimator, seed, data, x_test, classes, self.probabilities, config)
            for seed, data in zip(seeds, zip(x, y, weights, strict=True), strict=True)
            for estimator in self.estimators
        )
        shape, n = (len(x), len(self.estimators)), x.shape[1]
        outputs, converged = (np.reshape(part, (*shape, *np.shape(part[0]))) for part in zip(*fits, strict=True))
        status = np.where(converged, Status.CONVERGED.code, Status.MAX_STEPS.code)
        if classes is not None:
            counts = np.array([len(np.unique(labels[used > 0])) for labels, used in zip(y, weights, strict=True)])
            status[counts < len(classes)] = Status.MISSING_CLASS.code
        return Fits(
            predictions=jax.device_put(outputs[:, :, n:]),
            train_error=call_compiled(_train_error, self.survey.loss, outputs[:, :, :n], y, weights),
            status=jax.device_put(status),
            accepted=jax.device_put(np.ones(len(x), bool)),
        )


def _train_error(loss: Any, outputs: Any, y: Any, weights: Any) -> Array:
    def one_fit(output: Array, y: Array, weights: Array) -> Array:
        return mean_loss(loss(output, y), weights)

    return jax.vmap(jax.vmap(one_fit, (0, None, None)))(outputs, y, weights)


@fast_path(Estimator, sweeps=("_held",), for_any_source=True)
def estimator_fitters(models: Sequence[Estimator], survey: Survey) -> Iterator[Fitter]:
    probabilities = models[0].is_classifier and survey.needs_probabilities
    if probabilities and (lacking := [model for model in models if not hasattr(model.estimator, "predict_proba")]):
        raise ValueError(f"This loss needs predict_proba, which {lacking[0].name} lacks. Use loss='zero_one'.")
    yield HostFits([model.estimator for model in models], survey, probabilities)
