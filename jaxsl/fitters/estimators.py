"""scikit-learn's estimators, fitted on the host through joblib, one clone for each training set and cell.

It applies to every estimator, declines nothing, and is the only way to fit one.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsl.core.arrays import TrainingSet, error_of
from jaxsl.core.compiled import call_compiled
from jaxsl.core.trees import OnHost
from jaxsl.fitters.base import Fits, Fitter, Survey
from jaxsl.fitters.table import fast_path
from jaxsl.fitters.training_sets import OneSet, TrainingSets
from jaxsl.models import adopt, traits
from jaxsl.models.bagging import Bagging
from jaxsl.models.estimator import Estimator
from jaxsl.models.estimator_fit import Wanted, fit_and_predict
from jaxsl.models.pipeline import Pipeline
from jaxsl.solvers.status import Status


class HostFits(Fitter, OnHost):
    name = "scikit-learn"

    models: list[Any]
    survey: Survey

    def __call__(self, sets: TrainingSets) -> Fits:
        each = list(sets.one_by_one(self.survey.x_test))
        if self.survey.extra == "coefficients":
            return self._coefficients(each)
        fits = self._by_joblib(each) if type(self.models[0]) is Estimator else self._in_turn(each)
        outputs, status, spreads = zip(*fits, strict=True)

        # Folds may differ in size. Rows of weight 0 bring them to one shape, so that their errors compile once.
        cells, longest = len(self.models), max(len(data.y) for _, data, _ in each)
        fitted, predictions, y, weights = [], [], [], []
        for i, (_, data, _) in enumerate(each):
            own, rows = np.stack(outputs[i * cells : (i + 1) * cells]), np.arange(longest) % len(data.y)
            fitted.append(own[:, rows])
            predictions.append(own[:, len(data.y) :])
            y.append(data.y[rows])
            weights.append(np.pad(data.weights, (0, longest - len(data.y))))
        extras = {} if spreads[0] is None else {"diversity": np.reshape(spreads, (len(each), cells, -1))}
        return Fits(
            predictions=jax.device_put(np.stack(predictions)),
            train_error=call_compiled(_train_error, self.survey.loss, *map(np.stack, (fitted, y, weights))),
            status=jax.device_put(np.reshape(status, (-1, cells))),
            accepted=jax.device_put(np.ones(len(each), bool)),
            extras=jax.device_put(extras),
        )

    def _by_joblib(self, each: list[OneSet]) -> Iterator[tuple[np.ndarray, int, None]]:
        """For each set and then each cell: the outputs at its rows and test points, its status, and no diversity."""
        import joblib
        from sklearn import get_config

        survey, inputs = self.survey, self.models[0].inputs
        classes = None if survey.classes is None else np.array(survey.classes)
        config = get_config()  # it belongs to this thread, so a worker would not see it

        def calls(seed: np.ndarray, data: TrainingSet, x_test: np.ndarray) -> Iterator[Any]:
            points = np.concatenate([data.x, x_test])
            points = points if any(self.models[0].schema.levels) else points.astype(survey.dtype)
            rows, points = (inputs(points[: len(data.y)]), data.y, data.weights), inputs(points)
            for model in self.models:
                wanted = _wanted(model, survey)
                yield joblib.delayed(fit_and_predict)(model.estimator, seed, rows, points, classes, wanted, config)

        fits: Any = joblib.Parallel()(call for one in each for call in calls(*one))
        lacks_a_class = [classes is not None and len(set(d.y[d.weights > 0])) < len(classes) for _, d, _ in each]
        for (output, converged), lacks in zip(fits, np.repeat(lacks_a_class, len(self.models)), strict=True):
            status = Status.MISSING_CLASS if lacks else Status.CONVERGED if converged else Status.MAX_STEPS
            yield output, status.code, None

    def _coefficients(self, each: list[OneSet]) -> Fits:
        def fit(model: Any, seed: np.ndarray, data: TrainingSet) -> tuple[Any, int]:
            params, info = adopt.train(model, self.survey.dtype, _key(seed), *data)
            return traits.estimates(model, params, *data).get("coef", np.nan), np.asarray(info.status).item()

        coef, status = zip(*(fit(model, seed, data) for seed, data, _ in each for model in self.models), strict=True)
        status = jnp.asarray(np.reshape(status, (len(each), -1)))
        coef = jnp.asarray(np.reshape(np.broadcast_arrays(*coef), (*status.shape, -1)))
        return Fits(None, jnp.full(status.shape, jnp.nan), status, jnp.ones(len(each), bool), {"coef": coef})

    def _in_turn(self, each: list[OneSet]) -> Iterator[tuple[np.ndarray, int, np.ndarray | None]]:
        """The same for a model that holds estimators, such as `Tuned`."""
        for (seed, data, x_test), model in itertools.product(each, self.models):
            params, info = adopt.train(model, self.survey.dtype, _key(seed), *data)
            output = adopt.apply(model, self.survey.dtype, params, jnp.concatenate([data.x, x_test]))
            diversity = _diversity(model, params, jnp.asarray(x_test)) if self.survey.splits is None else None
            yield np.asarray(output), np.asarray(info.status).item(), diversity


def _diversity(model: Any, params: Any, x: Array) -> np.ndarray | None:
    """For an ensemble, the spread of its members about their mean at each point."""
    if type(model) is Pipeline:
        return _diversity(model.model, params.model, model.transform(params.steps, x))
    if type(model) is not Bagging:
        return None
    return np.var(np.asarray(model.member_predictions(params, x)), axis=0).reshape(len(x), -1).sum(axis=1)


def _key(seed: Any) -> Array:
    return jax.random.wrap_key_data(seed, impl="threefry2x32")


def _wanted(model: Estimator, survey: Survey) -> Wanted:
    """A fold's probabilities go back to the user. But `SVC` gets its own from another fit than its votes."""
    if not survey.counts_votes:
        return "best"
    if survey.splits is None or not hasattr(model.estimator, "predict_proba"):
        return "votes"
    settings = model.estimator.get_params().items()
    return "votes" if any(name.endswith("probability") and value is True for name, value in settings) else "best"


def _train_error(loss: Any, outputs: Any, y: Any, weights: Any) -> Array:
    return jax.vmap(jax.vmap(functools.partial(error_of, loss), (0, None, None)))(outputs, y, weights)


@fast_path(Estimator, sweeps=("_held",), for_any_source=True)
def estimator_fitters(models: Sequence[Any], survey: Survey) -> Iterator[Fitter]:
    yield HostFits(list(models), survey)
