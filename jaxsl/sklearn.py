"""Any jaxsl model as a scikit-learn estimator. This module needs the `sklearn` extra.

The model's fields are parameters, so `GridSearchCV` can sweep `model__l2` or `model__basis__degree`.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state, get_tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

import jaxsl as sl
from jaxsl.base.categories import TakesCategories
from jaxsl.base.checked import as_model
from jaxsl.base.composite import BehindSteps, Composite, holds, with_classes
from jaxsl.base.host import HostModel
from jaxsl.base.model import Model, TrainingFacts, tags_of
from jaxsl.data.row_order import check_same_rows
from jaxsl.data.schema import Target
from jaxsl.plan.grid import Grid, fields_of
from jaxsl.studies.fits.fit import fit

__all__ = ["Classifier", "Regressor"]

_AMPLE_ROWS = 10_000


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
        """`X`, or with `y` both, checked as scikit-learn's own estimators check them."""
        model = as_model(self._model())
        if hasattr(X, "columns") and holds(model, _reads_column_types):  # an array would lose them
            validate_data(self, X, *y, reset=options.get("reset", True), skip_check_array=True)
            return (X, column_or_1d(y[0], warn=True)) if y else X
        options["ensure_all_finite"] = "allow-nan" if tags_of(model).allows_missing else True
        if holds(model, lambda part: _codes_categories(part) or isinstance(part, sl.Columns)):
            # The checked array is not passed on, because NumPy makes text of the numbers in a list that has both.
            found: Any = validate_data(self, X, *y, dtype=None, **options)
            return (X, found[1]) if y else X
        found = validate_data(self, X, *y, **options)
        return (_named_like(X, found[0]), found[1]) if y else _named_like(X, found)

    def __sklearn_tags__(self) -> Any:
        tags, model = super().__sklearn_tags__(), as_model(self._model())
        fills = holds(model, lambda part: isinstance(part, sl.Impute))
        tags.input_tags.allow_nan = tags_of(model).allows_missing and (
            fills or not holds(model, _estimator_refuses_nan)
        )
        tags.input_tags.categorical = tags.input_tags.string = holds(model, _codes_categories)
        return tags


def _codes_categories(part: Model) -> bool:
    return isinstance(part, TakesCategories) and not isinstance(part, Composite)


def _reads_column_types(part: Model) -> bool:
    return isinstance(part, BehindSteps | HostModel) or _codes_categories(part)


def _estimator_refuses_nan(part: Model) -> bool:
    return isinstance(part, HostModel) and not get_tags(part.estimator).input_tags.allow_nan


def _takes_labels(model: Any, y: list[int]) -> bool:
    """Whether the model's own checks pass for an ample training set with these values of `y`."""
    model = as_model(model)
    try:
        model = with_classes(model, len(y)) if model.is_classifier else model
        model.check_training_set(TrainingFacts(_AMPLE_ROWS, float(_AMPLE_ROWS), np.array(y), Target()))
    except ValueError:
        return False
    return True


def _takes_many_classes(model: Any) -> bool:
    return _takes_labels(model, [0, 1, 2]) or not _takes_labels(model, [0, 1])


class Regressor(RegressorMixin, _Wrapper):
    """`model`, by default `LinearRegression()`, as a regressor. `fit_` is its `jaxsl.Fit`.

    `random_state` and `dtype` are the `seed` and `dtype` of `jaxsl.fit`.
    """

    _default = sl.LinearRegression()

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        check_same_rows(X=X, y=y, sample_weight=sample_weight)
        X, y = self._validated(X, y, y_numeric=True)
        return self._fit(X, y, sample_weight)

    def predict(self, X: Any) -> np.ndarray:
        X = self._inputs(X)
        return self.fit_.predict(X)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = not _takes_labels(self._model(), [-1]) and _takes_labels(self._model(), [1])
        return tags


class Classifier(ClassifierMixin, _Wrapper):
    """`model`, by default `LogisticRegression(l2=0.5)`, as a classifier. The other arguments are `Regressor`'s."""

    _default = sl.LogisticRegression(l2=0.5)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        check_same_rows(X=X, y=y, sample_weight=sample_weight)
        X, y = self._validated(X, y)
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        if len(self.classes_) < 2:
            raise ValueError("y holds only one class, and a classifier needs at least two.")
        if len(self.classes_) > 2 and not _takes_many_classes(self._model()):
            raise ValueError(f"Only binary classification is supported by this model, and y has {len(self.classes_)}.")
        return self._fit(X, y, sample_weight)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        X = self._inputs(X)
        fitted: Any = self.fit_
        return fitted.predict_log_proba(X)

    def predict_proba(self, X: Any) -> np.ndarray:
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        X = self._inputs(X)
        return self.fit_.predict(X).astype(self.classes_.dtype)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = _takes_many_classes(self._model())
        return tags
