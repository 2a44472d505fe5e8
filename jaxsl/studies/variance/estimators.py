"""scikit-learn estimators as the models of a study. They are fitted on the host, to the usual training sets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxsl.core.checks import check_whole
from jaxsl.core.data import Schema
from jaxsl.core.fingerprints import Fingerprint
from jaxsl.core.precision import full_precision
from jaxsl.core.trees import replace
from jaxsl.engine.host import OnHost
from jaxsl.engine.job import replicate_key
from jaxsl.files.settings import holds_code
from jaxsl.models.base import Model, Outcome, Setting, Shortcut, mean_loss
from jaxsl.models.estimator_fit import fit_and_predict
from jaxsl.models.estimator_parts import cloned, seeded_parameters
from jaxsl.solvers.status import Status
from jaxsl.sources.base import Source, TrainingSet
from jaxsl.studies.shared.probes import example_rows
from jaxsl.studies.variance.predictions import fit_chunk

_AS_GIVEN = ...


@dataclass(eq=False)
class _Held:
    """Hides an estimator from JAX, which would flatten or hash it."""

    estimator: Any


class Estimator(Model, OnHost):
    """Only its shortcut can fit it."""

    _held: _Held | None
    parameters: dict[str, Any]
    """What a grid can set. The estimator's own values are not copied here, or a float would turn 2 into 2.0."""
    _classifies: bool = eqx.field(static=True)

    @property
    def estimator(self) -> Any:
        return self._held and self._held.estimator

    @property
    def name(self) -> str:
        return type(self.estimator).__name__

    @property
    def is_classifier(self) -> bool:
        return self._classifies

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError(
            f"{self.name} is a scikit-learn estimator, which only a study can fit. For one fit, call its own fit "
            "method on the training set from jaxsl.replay(source, replicate, seed=...)."
        )

    train = apply = _refuse

    def bind(self, schema: Schema, x: np.ndarray, n_classes: int | None, dtype: str) -> Self:
        schema.refuse_text()
        estimator, chosen = cloned([self.estimator, {k: v for k, v in self.parameters.items() if v is not _AS_GIVEN}])
        return replace(self, _held=_Held(estimator.set_params(**chosen)), parameters={})

    def family(self) -> Self:
        return replace(self, _held=None, parameters={})

    def shortcuts(self, cells: Sequence[Any], setting: Setting) -> list[Shortcut]:
        probabilities = self.is_classifier and setting.needs_probabilities
        if probabilities and (lacking := [cell for cell in cells if not hasattr(cell.estimator, "predict_proba")]):
            raise ValueError(f"This loss needs predict_proba, which {lacking[0].name} lacks. Use loss='zero_one'.")
        return [_HostFits([cell.estimator for cell in cells], setting, probabilities)]


class _HostFits(Shortcut, OnHost):
    estimators: list[Any]
    setting: Setting
    probabilities: bool

    def __call__(self, keys: PRNGKeyArray, x: Any, y: Any, weights: Array) -> Outcome:
        import joblib
        from sklearn import get_config

        seeds, x, y, shares = jax.device_get((jax.random.key_data(keys), x, y, weights))
        x, x_test = (np.asarray(points, self.setting.dtype) for points in (x, self.setting.x_test))
        classes = None if self.setting.classes is None else np.array(self.setting.classes)
        config = get_config()  # it belongs to this thread, so a worker would not see it
        fits: Any = joblib.Parallel()(
            joblib.delayed(fit_and_predict)(estimator, seed, data, x_test, classes, self.probabilities, config)
            for seed, data in zip(seeds, zip(x, y, shares, strict=True), strict=True)
            for estimator in self.estimators
        )
        shape, n = (len(x), len(self.estimators)), x.shape[1]
        outputs, converged = (np.reshape(part, (*shape, *np.shape(part[0]))) for part in zip(*fits, strict=True))
        status = np.where(converged, Status.CONVERGED.code, Status.MAX_STEPS.code)
        if classes is not None:
            counts = np.array([len(np.unique(labels[used > 0])) for labels, used in zip(y, shares, strict=True)])
            status[counts < len(classes)] = Status.MISSING_CLASS.code
        train_error = _train_error(self.setting.loss, outputs[:, :, :n], y, shares)
        return Outcome(jnp.asarray(outputs[:, :, n:]), train_error, jnp.asarray(status), jnp.ones(len(x), bool))


@eqx.filter_jit
def _train_error(loss: Any, outputs: Any, y: Any, weights: Any) -> Array:
    def one_fit(output: Array, y: Array, weights: Array) -> Array:
        return mean_loss(loss(output, y), weights)

    return jax.vmap(jax.vmap(one_fit, (0, None, None)))(outputs, y, weights)


def host_fits(model: Model, source: Source, setting: Setting, seed: int, count: int) -> np.ndarray:
    """An estimator's test predictions in the first `count` replicates."""
    numbers = np.arange(check_whole("count", count, low=1, high=1000))
    with full_precision():
        keys = jax.vmap(replicate_key, (None, 0))(np.int64(seed), numbers)
        return np.array(fit_chunk(model.shortcuts([model], setting)[0], source, keys)[0].predictions[:, 0])


def adopt_estimators(model: Any) -> Any:
    """A model or a dict of them, with each scikit-learn estimator wrapped."""
    if isinstance(model, Mapping):
        return {name: adopt_estimators(one) for name, one in model.items()}
    if isinstance(model, type | eqx.Module) or not hasattr(model, "get_params"):
        return model
    from sklearn.base import is_classifier, is_regressor

    if not (is_classifier(model) or is_regressor(model)):
        raise ValueError(f"model must be a regressor or a classifier, and {type(model).__name__} is neither.")
    names = [name for name in model.get_params() if name not in seeded_parameters(model)]
    return Estimator(_Held(model), dict.fromkeys(names, _AS_GIVEN), bool(is_classifier(model)))


def estimator_fingerprint(model: Model, setting: Setting) -> Fingerprint | None:
    """Of a user's own estimator, or one that holds a user's function. It cannot be traced, so its outputs decide."""
    if not isinstance(model, Estimator) or not holds_code(model.estimator):
        return None

    def output(number: int) -> Array:
        data = example_rows(number, TrainingSet(setting.x, setting.y, setting.weights), setting.n_train)
        way = model.shortcuts([model], setting)[0]
        return way(replicate_key(0, number)[None], *(column[None] for column in data)).predictions

    return Fingerprint(f"model ({model.name})", None, output)
