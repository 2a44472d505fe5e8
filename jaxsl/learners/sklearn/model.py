"""scikit-learn estimators as models. They run on the host, so their `train` and `apply` need concrete arrays."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxsl.base.classifier import winner
from jaxsl.base.composite import Composite
from jaxsl.base.model import Model
from jaxsl.base.status import Info, Status
from jaxsl.data.schema import Schema
from jaxsl.learners.sklearn.coefficients import coefficients_of
from jaxsl.learners.sklearn.fitting import Wanted, fit_one, outputs_of
from jaxsl.learners.sklearn.parts import cloned, seeded_parameters, takes_pairs
from jaxsl.runtime.pytrees import OnHost, is_traced, replace, runs_on_host

_AS_GIVEN = ...


@dataclass(eq=False)
class _Held:
    """Hides an estimator from JAX, which would flatten or hash it."""

    estimator: Any


class Estimator(Model, OnHost):
    _held: _Held | None
    parameters: dict[str, Any]
    """What a grid can set. The estimator's own values are not copied here, or a float would turn 2 into 2.0."""
    _classifies: bool = eqx.field(static=True)
    schema: Schema | None = eqx.field(default=None, static=True, repr=False)
    """Once bound, how to give the rows back their names, types and text."""
    labels: tuple[Any, ...] | None = eqx.field(default=None, static=True, repr=False)
    """The labels that the estimator is given for `y = 0..K-1`."""
    follows_predict: bool = eqx.field(default=False, static=True, repr=False)
    """See `following_predict`."""

    heeds_weights = True  # rows of weight 0 are not handed over
    narrows_inputs: ClassVar[bool] = True

    @property
    def estimator(self) -> Any:
        return self._held and self._held.estimator

    @property
    def name(self) -> str:
        return type(self.estimator).__name__

    @property
    def is_classifier(self) -> bool:
        return self._classifies

    @property
    def n_classes(self) -> int | None:
        return None if self.labels is None else len(self.labels)

    def with_classes(self, n_classes: int | None) -> Self:
        return self if n_classes == self.n_classes else replace(self, labels=tuple(range(n_classes or 0)))

    def takes_gaps(self) -> bool:
        return True

    def why_not_linear_in_y(self) -> str:
        return "nothing shows that a scikit-learn estimator is"

    def bind(self, schema: Schema, x: np.ndarray, n_classes: int | None, dtype: str) -> Self:
        estimator, chosen = cloned([self.estimator, {k: v for k, v in self.parameters.items() if v is not _AS_GIVEN}])
        bound = replace(self, _held=_Held(estimator.set_params(**chosen)), parameters={}, schema=schema)
        if takes_pairs(estimator, is_square=len(x) == schema.width):
            raise ValueError(
                f"{self.name} is pairwise: it takes a precomputed matrix with a column for each training row, and "
                "jaxsl draws only rows. Give it the inputs themselves, and a function as its kernel or metric."
            )
        return bound.with_classes(n_classes) if self.is_classifier else bound

    def inputs(self, x: Any) -> Any:
        """Coded rows as the estimator receives them."""
        return np.array(x) if self.schema is None else self.schema.decoded(np.array(x))

    def train(self, key: PRNGKeyArray, x: Any, y: Any, weights: Any = None) -> tuple[_Held, Info]:
        from sklearn import get_config

        if is_traced((key, x, y, weights)):
            raise ValueError(f"{self.name} is a scikit-learn estimator, so it cannot run under jit, vmap or grad.")
        weights = np.ones(len(y)) if weights is None else np.asarray(weights)
        x, y, weights = (np.asarray(part)[weights > 0] for part in (x, y, weights))
        seed, classes = np.asarray(jax.random.key_data(key)), None if self.labels is None else np.array(self.labels)
        fitted, converged = fit_one(self.estimator, seed, (self.inputs(x), y, weights), classes, get_config())
        lacks_a_class = classes is not None and len(np.unique(y)) < len(classes)
        status = Status.MISSING_CLASS if lacks_a_class else Status.CONVERGED if converged else Status.MAX_STEPS
        return _Held(fitted), Info(status.code)

    def apply(self, params: _Held, x: Any) -> Any:
        best = self.outputs(params, X := self.inputs(x))
        if not self.follows_predict:
            return best
        votes = self.outputs(params, X, "votes")
        return np.where((winner(best) == winner(votes))[:, None], best, votes)

    def describe(self, params: _Held, x: Array, y: Array, weights: Array) -> dict[str, Any]:
        """A linear estimator's coefficients. Those at the end of a pipeline are for the columns that reach it."""
        return coefficients_of(params.estimator, self.inputs(np.asarray(x)[np.asarray(weights) > 0]))

    def coefficient_names(self, inputs: Schema) -> tuple[str, ...] | None:
        return None if hasattr(self.estimator, "steps") else tuple(map(inputs.name, range(inputs.width)))

    def outputs(self, params: _Held, X: Any, wanted: Wanted = "best") -> np.ndarray:
        """Those of `apply`, for rows in the user's own form."""
        return outputs_of(params.estimator, X, None if self.labels is None else np.array(self.labels), wanted)


def with_labels(model: Any, labels: tuple[Any, ...] | None) -> Any:
    """A bound model whose estimators see the user's own labels, which their `class_weight` may name."""
    if labels is None or not runs_on_host(model):
        return model
    if isinstance(model, Composite):
        return model.with_parts(tuple(with_labels(part, labels) for part in model.parts))
    return replace(model, labels=labels) if isinstance(model, Estimator) else model


def following_predict(model: Any) -> Any:
    """The model whose `apply` puts first the class that is predicted. It takes the same parameters.

    An estimator's `predict` need not give its most probable class: it may have a threshold, or like `SVC` get its
    probabilities from another fit. In such a row, all of its probability goes to the class that it predicts. The other
    rows keep their probabilities, for an ensemble to average.
    """
    if not runs_on_host(model) or not model.is_classifier:
        return model
    if isinstance(model, Composite):
        return model.with_parts(tuple(map(following_predict, model.parts)))
    return replace(model, follows_predict=True) if isinstance(model, Estimator) else model


def check_outputs(model: Any, loss_name: str) -> None:
    """Raise if the loss needs probabilities, or a ranking, that an estimator within the model does not give."""
    for part in model.parts if isinstance(model, Composite) else ():
        check_outputs(part, loss_name)
    if isinstance(model, Estimator) and model.is_classifier and loss_name != "zero_one":
        methods = ["predict_proba", *["decision_function"] * (loss_name == "auc")]
        if not any(hasattr(model.estimator, method) for method in methods):
            raise ValueError(f"This loss needs predict_proba, which {model.name} lacks. Use loss='zero_one'.")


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
