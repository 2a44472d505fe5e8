"""scikit-learn's estimators, fitted on the host through joblib, one clone for each training set and cell.

It applies to every estimator, declines nothing, and is the only way to fit one.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsl.base import checked
from jaxsl.base.classifier import winner
from jaxsl.base.composite import estimates_of
from jaxsl.base.fitter import Fits, Fitter, Survey, fast_path
from jaxsl.base.host import following_predict
from jaxsl.base.status import Status
from jaxsl.base.training_sets import OneSet, TrainingSets
from jaxsl.data.arrays import TrainingSet, error_of
from jaxsl.learners.compose.bagging import Bagging
from jaxsl.learners.compose.pipeline import Pipeline
from jaxsl.learners.sklearn.fitting import Wanted, fit_and_predict
from jaxsl.learners.sklearn.model import Estimator
from jaxsl.runtime.compiled import call_compiled
from jaxsl.runtime.pytrees import OnHost


class _HostFit(NamedTuple):
    """One cell fitted to one training set."""

    output: np.ndarray
    """What the loss scores, at the training rows and then at the test points."""
    status: int
    extras: dict[str, np.ndarray]
    """At the test points: see `Fits.extras`."""


class HostFits(Fitter, OnHost):
    name = "scikit-learn"

    models: list[Any]
    survey: Survey

    def __call__(self, sets: TrainingSets) -> Fits:
        each = list(sets.one_by_one(self.survey.x_test))
        if self.survey.extra == "coefficients":
            return self._coefficients(each)
        cells, longest = len(self.models), max(len(data.y) for _, data, _ in each)
        if type(self.models[0]) is Estimator:
            each = [(seed, _with_weight(data), x_test) for seed, data, x_test in each]
            fits = self._by_joblib(each)
        else:
            fits = self._in_turn(each)
        outputs, status, extras = zip(*fits, strict=True)

        # Folds may differ in size. Rows of weight 0 bring them to one shape, so that their errors compile once.
        fitted, predictions, y, weights = [], [], [], []
        for i, (_, data, _) in enumerate(each):
            own, rows = np.stack(outputs[i * cells : (i + 1) * cells]), np.arange(longest) % len(data.y)
            fitted.append(own[:, rows])
            predictions.append(own[:, len(data.y) :])
            y.append(data.y[rows])
            weights.append(np.pad(data.weights, (0, longest - len(data.y))))
        by_set = jax.tree.map(lambda *fits: np.reshape(fits, (len(each), cells, *fits[0].shape)), *extras)
        return Fits(
            predictions=jax.device_put(np.stack(predictions)),
            train_error=call_compiled(_train_error, self.survey.loss, *map(np.stack, (fitted, y, weights))),
            status=jax.device_put(np.reshape(status, (-1, cells))),
            accepted=jax.device_put(np.ones(len(each), bool)),
            extras=jax.device_put(by_set),
        )

    @property
    def _keeps_classes(self) -> bool:
        """A fold's probabilities and its predicted classes both go back to the user, whichever of them is scored."""
        return (
            self.survey.splits is not None and self.survey.target.classes is not None and self.survey.needs_predictions
        )

    def _by_joblib(self, each: list[OneSet]) -> Iterator[_HostFit]:
        """For each set, and then each cell."""
        import joblib
        from sklearn import get_config

        survey, first = self.survey, self.models[0]
        classes = None if survey.target.classes is None else np.array(survey.target.classes)
        config = get_config()  # it belongs to this thread, so a worker would not see it
        scored: Wanted = "votes" if survey.counts_votes else "best"

        def inputs(x: np.ndarray) -> Any:
            return first.inputs(x if any(first.schema.levels) else x.astype(survey.dtype))

        def calls(seed: np.ndarray, data: TrainingSet, x_test: np.ndarray) -> Iterator[Any]:
            rows, points = (inputs(data.x), data.y, data.weights), inputs(np.concatenate([data.x, x_test]))
            held_out = inputs(x_test) if self._keeps_classes else None
            for model in self.models:
                questions: list[tuple[Any, Wanted]] = [(points, scored)]
                if self._keeps_classes and not survey.counts_votes:
                    questions.append((held_out, "votes"))
                elif self._keeps_classes and hasattr(model.estimator, "predict_proba"):
                    questions.append((held_out, "best"))
                yield joblib.delayed(fit_and_predict)(model.estimator, seed, rows, questions, classes, config)

        fits: Any = joblib.Parallel()(call for one in each for call in calls(*one))
        for i, (outputs, converged) in enumerate(fits):
            _, data, x_test = each[i // len(self.models)]
            lacks_a_class = classes is not None and len(set(data.y)) < len(classes)
            status = Status.MISSING_CLASS if lacks_a_class else Status.CONVERGED if converged else Status.MAX_STEPS
            extras = {}
            if self._keeps_classes:
                at_held_out = outputs[0][len(data.y) :], outputs[-1][-len(x_test) :]
                votes, log_proba = at_held_out if survey.counts_votes else at_held_out[::-1]
                extras = {"log_proba": log_proba, "votes": winner(votes)}
            yield _HostFit(outputs[0], status.code, extras)

    def _coefficients(self, each: list[OneSet]) -> Fits:
        def fit(model: Any, seed: np.ndarray, data: TrainingSet) -> tuple[Any, int]:
            params, info = checked.train(model, self.survey.dtype, _key(seed), *data)
            return estimates_of(model, params, *data).get("coef", np.nan), np.asarray(info.status).item()

        coef, status = zip(*(fit(model, seed, data) for seed, data, _ in each for model in self.models), strict=True)
        status = jnp.asarray(np.reshape(status, (len(each), -1)))
        coef = jnp.asarray(np.reshape(np.broadcast_arrays(*coef), (*status.shape, -1)))
        return Fits(None, jnp.full(status.shape, jnp.nan), status, jnp.ones(len(each), bool), {"coef": coef})

    def _in_turn(self, each: list[OneSet]) -> Iterator[_HostFit]:
        """The same for a model that holds estimators, such as `Tuned`."""
        survey = self.survey
        for (seed, data, x_test), model in itertools.product(each, self.models):
            params, info = checked.train(model, survey.dtype, _key(seed), *data)
            scored = following_predict(model) if survey.counts_votes else model
            output = np.asarray(checked.apply(scored, survey.dtype, params, jnp.concatenate([data.x, x_test])))
            extras, x_test = {}, jnp.asarray(x_test)
            if self._keeps_classes:
                votes = np.asarray(checked.apply(following_predict(model), survey.dtype, params, x_test))
                log_proba = np.asarray(checked.apply(model, survey.dtype, params, x_test))
                extras = {"log_proba": log_proba, "votes": winner(votes)}
            elif survey.splits is None and (diversity := _diversity(model, params, x_test)) is not None:
                extras = {"diversity": diversity}
            yield _HostFit(output, np.asarray(info.status).item(), extras)


def _with_weight(data: TrainingSet) -> TrainingSet:
    """Without its rows of weight 0, which a part that takes no weights would learn from."""
    return TrainingSet(*(column[data.weights > 0] for column in data))


def _diversity(model: Any, params: Any, x: Array) -> np.ndarray | None:
    """For an ensemble, the spread of its members about their mean at each point."""
    if type(model) is Pipeline:
        return _diversity(model.model, params.model, model.transform(params.steps, x))
    if type(model) is not Bagging:
        return None
    return np.var(np.asarray(model._member_predictions(params, x)), axis=0).reshape(len(x), -1).sum(axis=1)


def _key(seed: Any) -> Array:
    return jax.random.wrap_key_data(seed, impl="threefry2x32")


def _train_error(loss: Any, outputs: Any, y: Any, weights: Any) -> Array:
    return jax.vmap(jax.vmap(functools.partial(error_of, loss), (0, None, None)))(outputs, y, weights)


@fast_path(Estimator, sweeps=("_held",), for_any_source=True)
def estimator_fitters(models: Sequence[Any], survey: Survey) -> Iterator[Fitter]:
    yield HostFits(list(models), survey)
