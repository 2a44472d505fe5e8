"""scikit-learn estimators as the models of a study. They are fitted on the host, to the usual training sets."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import equinox as eqx
import numpy as np

from jaxsl.core.data import Schema
from jaxsl.core.trees import OnHost, replace
from jaxsl.models.base import Model
from jaxsl.models.estimator_parts import cloned, seeded_parameters

_AS_GIVEN = ...


@dataclass(eq=False)
class _Held:
    """Hides an estimator from JAX, which would flatten or hash it."""

    estimator: Any


class Estimator(Model, OnHost):
    """Only `fitters/estimators.py` can fit it."""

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
