"""Any jaxsl model as a scikit-learn estimator. This module needs the `sklearn` extra.

The model's fields are parameters, so `GridSearchCV` can sweep `model__l2` or `model__basis__degree`.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from jaxsl.core.row_order import check_same_rows
from jaxsl.models.adopt import as_model
from jaxsl.models.classifier import winner
from jaxsl.models.composite import holds
from jaxsl.models.linear.linear_regression import LinearRegression
from jaxsl.models.linear.logistic_regression import LogisticRegression
from jaxsl.models.pipeline import Pipeline
from jaxsl.studies.fits.fit import fit
from jaxsl.studies.shared.grid import Grid, fields_of

__all__ = ["Classifier", "Regressor"]


@dataclass
class _Named:
    """The array that scikit-learn has checked, with the column names that it dropped."""

    values: np.ndarray
    columns: Any

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype, copy=copy)


def _named_like(given: Any, checked: Any) -> Any:
    return _Named(checked, given.columns) if hasattr(given, "columns") else checked


class _Wrapper(BaseEstimator):
    _default: Any

    def __init__(self, model: Any = None, *, random_state: Any = 0, dtype: str = "float64") -> None:
        self.model, self.random_state, self.dtype = model, random_state, dtype

    def _model(self) -> Any:
        return self._default if self.model is None else self.model

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        fields = fields_of(self.model) if deep else ()
        return super().get_params(deep=False) | {"__".join(("model", *path)): value for path, value in fields}

    def set_params(self, **params: Any) -> Self:
        inner = {name.replace("__", "."): [params.pop(name)] for name in list(params) if name.startswith("model__")}
        super().set_params(**params)
        if inner:  # models are immutable, so this one is replaced
            (self.model,) = Grid(self._model(), None, inner).models
        return self

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> Self:
        if as_model(self._model()).is_classifier != self._default.is_classifier:
            raise ValueError(f"model must be a {type(self).__name__.lower()}, got {self.model!r}.")
        if sample_weight is not None and not np.asarray(sample_weight).any():
            raise ValueError("sample_weight is zero for every row. At least one needs a positive weight.")
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        self.fit_ = fit(self._model(), X, y, sample_weight, seed=int(seed), dtype=self.dtype)
        return self

    def _inputs(self, X: Any) -> Any:
        check_is_fitted(self)
        return self._validated(X, reset=False)

    def _validated(self, X: Any, *y: Any, **options: Any) -> Any:
        """`X`, or with `y` both. A pipeline takes text and gaps, so it is given `X` as it is, and checks it itself."""
        if holds(as_model(self._model()), lambda part: isinstance(part, Pipeline)):
            validate_data(self, X, reset=options.get("reset", True), skip_check_array=True)
            return (X, column_or_1d(y[0], warn=True)) if y else X
        found: Any = validate_data(self, X, *y, **options)
        return (_named_like(X, found[0]), found[1]) if y else _named_like(X, found)


class Regressor(RegressorMixin, _Wrapper):
    """`model`, by default `LinearRegression()`, as a regressor. `fit_` is its `jaxsl.Fit`.

    `random_state` and `dtype` are the `seed` and `dtype` of `jaxsl.fit`.
    """

    _default = LinearRegression()

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        check_same_rows(X=X, y=y, sample_weight=sample_weight)
        X, y = self._validated(X, y, y_numeric=True)
        return self._fit(X, y, sample_weight)

    def predict(self, X: Any) -> np.ndarray:
        X = self._inputs(X)
        return self.fit_.predict(X)


class Classifier(ClassifierMixin, _Wrapper):
    """`model`, by default `LogisticRegression(l2=0.5)`, as a classifier. The other arguments are `Regressor`'s."""

    _default = LogisticRegression(l2=0.5)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        check_same_rows(X=X, y=y, sample_weight=sample_weight)
        X, y = self._validated(X, y)
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        if len(self.classes_) < 2:
            raise ValueError("y holds only one class, and a classifier needs at least two.")
        return self._fit(X, y, sample_weight)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        X = self._inputs(X)
        fitted: Any = self.fit_
        return fitted.predict_log_proba(X)

    def predict_proba(self, X: Any) -> np.ndarray:
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        codes = winner(self.predict_log_proba(X))
        return self.classes_[codes]
