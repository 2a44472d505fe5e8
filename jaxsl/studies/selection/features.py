"""Which input columns help: each one alone, or added one at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxsl.base.checked import as_model
from jaxsl.base.columns import OnColumns
from jaxsl.base.model import Model
from jaxsl.base.status import Status
from jaxsl.data.checks import check_whole
from jaxsl.data.copies import Copies
from jaxsl.report.table import Table, Tabular, estimates, show
from jaxsl.runtime.precision import refuse_tracers
from jaxsl.solvers.gram import scatter_of
from jaxsl.studies.selection.result import CrossValidation, why_no_best
from jaxsl.studies.selection.validation import Validation

__all__ = ["Ranking", "Selection", "forward", "rank"]

_OPTIMISM = "These folds chose the features, so the least errors are optimistic. Check them on other rows."


@dataclass(frozen=True, repr=False, eq=False)
class _Features(Tabular):
    features: list[Any]
    """A frame's column names, or else positions."""
    columns: np.ndarray
    """Their positions in X."""
    error: np.ndarray
    stderr: np.ndarray
    notes: list[str]

    def _text(self) -> dict[str, list[str]]:
        return {"feature": list(map(str, self.features)), "error": estimates(self.error, self.stderr)}

    def to_frame(self) -> Any:
        """A pandas frame with one row per feature."""
        import pandas as pd

        return pd.DataFrame({"feature": self.features, "error": self.error, "stderr": self.stderr})


@dataclass(frozen=True, repr=False, eq=False)
class Ranking(_Features):
    """Every feature, from the least cross-validated error to the most. All arrays are in that order."""

    correlation: np.ndarray
    """With y, or with the second of two classes. NaN for more classes, and for a constant column."""
    correlations: np.ndarray
    """Between the features."""

    def table(self) -> Table:
        columns = self._text()
        if not np.isnan(self.correlation).all():
            columns["correlation with y"] = [f"{value:.3f}" for value in self.correlation]
        if len(self.features) > 1:
            others = np.where(np.eye(len(self.features), dtype=bool), np.nan, self.correlations)
            nearest = np.argmax(np.nan_to_num(np.abs(others), nan=-1), axis=1)
            columns["most correlated with"] = [
                "" if np.isnan(row[j]) else f"{self.features[j]} ({row[j]:.3f})"
                for row, j in zip(others, nearest, strict=True)
            ]
        return Table("Cross-validated error of each feature alone", columns, self.notes)

    def to_frame(self) -> Any:
        return super().to_frame().assign(correlation=self.correlation)


@dataclass(frozen=True, repr=False, eq=False)
class Selection(_Features):
    """The features in the order of their choice. `error[i]` is that of the first `i + 1` together."""

    candidates: np.ndarray
    """The `(steps, d)` errors had each column of X been added at that step. NaN for those already in."""

    def table(self) -> Table:
        steps = {"step": [show(i + 1) for i in range(len(self.features))]}
        return Table("Forward selection by cross-validated error", steps | self._text(), self.notes)


def rank(model: Any, X: Any, y: Any, **options: Any) -> Ranking:
    """Cross-validate a model on each column alone. `options` are the keywords of `cross_validate`, less `grid`.

    >>> import numpy as np, jaxsl as sl
    >>> X = np.random.default_rng(0).normal(size=(40, 3))
    >>> sl.features.rank(sl.LinearRegression(), X, 5 * X[:, 2] + X[:, 0]).features[0]
    2
    """
    model, validation = _prepare(model, X, y, options)
    cv = _score(model, validation, [[j] for j in range(validation.schema.width)])
    order = np.argsort(cv.error, kind="stable")
    matrix = _correlations(validation)
    with_y = matrix[order, -1] if (validation.n_classes or 2) == 2 else np.full(len(order), np.nan)
    found = order, cv.error[order], cv.stderr[order], _notes([cv])
    return Ranking(_names(validation, order), *found, with_y, matrix[np.ix_(order, order)])


def forward(model: Any, X: Any, y: Any, *, count: int | None = None, **options: Any) -> Selection:
    """Add, one at a time, the column that lowers the cross-validated error most. Every step uses the same folds.

    Args:
        count: How many columns to choose. By default it stops when no column lowers the error.
        options: The keywords of `cross_validate`, less `grid`.

    >>> import numpy as np, jaxsl as sl
    >>> X = np.random.default_rng(0).normal(size=(40, 3))
    >>> sl.features.forward(sl.LinearRegression(), X, 5 * X[:, 2] + X[:, 0], count=2).features
    [2, 0]
    """
    model, validation = _prepare(model, X, y, options)
    d = validation.schema.width
    chosen: list[int] = []
    steps, errors, stderr, candidates = [], [], [], []
    for _ in range(d if count is None else check_whole("count", count, low=1, high=d)):
        # A chosen column's place is taken by a free one, so that the batch keeps its shape from step to step.
        free = np.setdiff1d(np.arange(d), chosen)
        cv = _score(model, validation, [[*chosen, free[0] if j in chosen else j] for j in range(d)])
        steps.append(cv)
        if cv.best is None and (not chosen or count is not None):
            raise why_no_best(cv.counts)
        row = np.where(np.isin(np.arange(d), chosen), np.nan, cv.error)
        best = int(np.argsort(row, kind="stable")[0])
        if count is None and chosen and not row[best] < errors[-1] * (1 - 1e-9):  # a gain of rounding is none
            break
        chosen, errors, stderr = [*chosen, best], [*errors, row[best]], [*stderr, cv.stderr[best]]
        candidates.append(row)
    found = np.array(chosen), np.array(errors), np.array(stderr), _notes(steps)
    return Selection(_names(validation, chosen), *found, np.array(candidates))


def _prepare(model: Any, X: Any, y: Any, options: dict[str, Any]) -> tuple[Model, Validation]:
    refuse_tracers(model)
    model = Copies().of(as_model(model))
    return model, Validation([model], X, y, **options)


def _score(model: Model, validation: Validation, subsets: list[list[Any]]) -> CrossValidation:
    models = [validation.bind([OnColumns(model=model, columns=np.array(subset, np.int32))])[0] for subset in subsets]
    places = np.arange(len(models))
    return CrossValidation(validation.run(models, [["subset", places.tolist(), False]], places, predict=False)[0])


def _names(validation: Validation, columns: Any) -> list[Any]:
    return [int(j) if validation.schema.names is None else validation.schema.names[j] for j in columns]


def _notes(results: Sequence[CrossValidation]) -> list[str]:
    seen = [status for status in Status if status is not Status.CONVERGED]
    seen = [status for status in seen if any(cv.counts[status].any() for cv in results)]
    return [_OPTIMISM, *(f"Some fits ended {status}. {status.advice}" for status in seen)]


def _correlations(validation: Validation) -> np.ndarray:
    """Of `[X | y]`, weighted."""
    x, y, weights = map(np.asarray, validation.data)
    live = weights > 0
    # A missing value, or text of more than two levels, leaves its column without a correlation.
    unusable = np.isnan(x).any(axis=0) | np.array([len(levels or ()) > 2 for levels in validation.schema.levels])
    x = np.where(unusable, 0, x) if unusable.any() else x
    products = scatter_of(x, y.astype(float), weights, np.flatnonzero(live)).products
    first = np.argmax(live)
    varies = np.append((x != x[first]).any(axis=0, where=live[:, None]), (y != y[first])[live].any())
    spread = np.where(varies, np.sqrt(np.diagonal(products)), np.nan)
    return np.clip(products / np.outer(spread, spread), -1, 1)
