"""scikit-learn estimators as models. They run on the host, so their `train` and `apply` need concrete arrays."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxsl.base.classifier import winner
from jaxsl.base.host import HostModel
from jaxsl.base.status import Info, Status
from jaxsl.base.tags import Coefficients, Tags
from jaxsl.data.schema import Schema
from jaxsl.learners.sklearn.coefficients import linear_coefficients
from jaxsl.learners.sklearn.fitting import Wanted, fit_one, outputs_of
from jaxsl.learners.sklearn.parts import cloned, seeded_parameters, takes_pairs, validating_parts
from jaxsl.runtime.pytrees import is_traced, replace

_AS_GIVEN = ...


@dataclass(eq=False)
class _Held:
    """Hides an estimator from JAX, which would flatten or hash it."""

    estimator: Any


class Estimator(HostModel):
    _held: _Held | None
    parameters: dict[str, Any]
    """What a grid can set. The estimator's own values are not copied here, or a float would turn 2 into 2.0."""
    _classifies: bool = eqx.field(static=True)
    schema: Schema | None = eqx.field(default=None, static=True, repr=False)
    """Once bound, how to give the rows back their names, types and text."""
    labels: tuple[Any, ...] | None = eqx.field(default=None, static=True, repr=False)
    """The labels that the estimator is given for `y = 0..K-1`, if not those numbers."""
    n_classes: int | None = eqx.field(default=None, static=True, repr=False)
    follows_predict: bool = eqx.field(default=False, static=True, repr=False)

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
    def _classes(self) -> np.ndarray | None:
        return None if self.n_classes is None else np.array(self.labels or range(self.n_classes))

    def __jaxsl_tags__(self) -> Tags:
        tags = super().__jaxsl_tags__()
        return tags.but(allows_missing=True, why_not_linear_in_y="nothing shows that a scikit-learn estimator is")

    def bind(self, schema: Schema, x: np.ndarray, n_classes: int | None, dtype: str) -> Self:
        estimator, chosen = cloned([self.estimator, {k: v for k, v in self.parameters.items() if v is not _AS_GIVEN}])
        bound = replace(self, _held=_Held(estimator.set_params(**chosen)), parameters={}, schema=schema)
        if takes_pairs(estimator, is_square=len(x) == schema.width):
            raise ValueError(
                f"{self.name} is pairwise: it takes a precomputed matrix with a column for each training row, and "
                "jaxsl draws only rows. Give it the inputs themselves, and a function as its kernel or metric."
            )
        return replace(bound, n_classes=n_classes) if self.is_classifier else bound

    def inputs(self, x: Any) -> Any:
        """Coded rows as the estimator receives them."""
        return np.array(x) if self.schema is None else self.schema.decoded(np.array(x))

    def train(self, key: PRNGKeyArray, x: Any, y: Any, weights: Any = None) -> tuple[_Held, Info]:
        from sklearn import get_config

        if is_traced((key, x, y, weights)):
            raise ValueError(f"{self.name} is a scikit-learn estimator, so it cannot run under jit, vmap or grad.")
        weights = np.ones(len(y)) if weights is None else np.asarray(weights)
        x, y, weights = (np.asarray(part)[weights > 0] for part in (x, y, weights))
        seed, classes = np.asarray(jax.random.key_data(key)), self._classes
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
        return linear_coefficients(params.estimator, self.inputs(np.asarray(x)[np.asarray(weights) > 0]))

    def explain_coefficients(self) -> Coefficients:
        return Coefficients(names=lambda _: None) if hasattr(self.estimator, "steps") else Coefficients()

    def fitted_estimator(self, params: _Held) -> Any:
        return params.estimator.estimator

    def validating_parts(self) -> list[str]:
        return validating_parts(self.estimator)

    def outputs(self, params: _Held, X: Any, wanted: Wanted = "best") -> np.ndarray:
        """Those of `apply`, for rows in the user's own form."""
        return outputs_of(params.estimator, X, self._classes, wanted)


def wrap(estimator: Any) -> Estimator:
    from sklearn.base import is_classifier, is_regressor

    if not (is_classifier(estimator) or is_regressor(estimator)):
        raise ValueError(f"model must be a regressor or a classifier, and {type(estimator).__name__} is neither.")
    names = [name for name in estimator.get_params() if name not in seeded_parameters(estimator)]
    return Estimator(
        _held=_Held(estimator), parameters=dict.fromkeys(names, _AS_GIVEN), _classifies=bool(is_classifier(estimator))
    )
