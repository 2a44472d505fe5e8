"""Cross-validation of a whole grid."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxsl.base.checked import as_model, with_estimators_wrapped
from jaxsl.base.fitter import Fitter
from jaxsl.base.training_sets import UNUSED
from jaxsl.plan.grid import Grid
from jaxsl.runtime.precision import refuse_tracers
from jaxsl.studies.selection.result import CrossValidation, Live
from jaxsl.studies.selection.validation import Validation
from jaxsl.studies.single_precision import needs_trial, warn_if_apart


def cross_validate(
    model: Any,
    X: Any,
    y: Any,
    *,
    folds: Any = 5,
    grid: Mapping[str, Any] | None = None,
    loss: str | Callable[[Any, Any], Any] | None = None,
    weights: Any = None,
    shuffle: bool = True,
    stratify: bool | None = None,
    systematic: bool = False,
    groups: Any = None,
    repeats: int = 1,
    seed: int = 0,
    dtype: str = "float64",
    chunk_size: int | None = None,
    progress: bool | None = None,
) -> CrossValidation:
    """Estimate the error of every cell of a grid on rows that it was not trained on. All cells get the same folds.

    Args:
        model: A model or a scikit-learn estimator, or a dict of them by name.
        folds: A number, `"loo"` to leave one out, an array with each row's fold number, or a scikit-learn splitter.
            Or a list or generator of `(train, test)` pairs of row positions, or one such pair.
        grid: Maps fields of the model, its basis or its solver to their values.
        loss: For a regressor `"squared"`, `"absolute"`, or `"poisson"`, which is the default for `PoissonRegression`.
            For a classifier `"zero_one"` (the default), `"log"`, `"brier"`, or `"auc"` for 1 - AUC. Or a JAX function
            `(output, y)` that gives each row's loss. A classifier's `output` is `(n, K)` log-probabilities, and its
            `y` class numbers.
        weights: One per row, for training and for scoring. A fold counts by the mean weight of its rows. A row of
            weight 0 is in no fold.
        shuffle: False makes each fold a run of consecutive rows.
        stratify: Give every fold the data's class proportions, which is the default for a classifier.
        systematic: Assign the rows in turn, so that row `i` is in fold `i % folds`; if stratified, class by class.
        groups: One label per row. Rows with the same label are held out together.
        repeats: Draw this many sets of random folds.
        seed: Seeds the folds and the learners.
        dtype: The least precision of the fits.
        chunk_size: The most folds to compute at once.
        progress: Show a progress bar. By default, in a terminal or notebook when the run is long.

    >>> import numpy as np, jaxsl as sl
    >>> x = np.linspace(0, 1, 30)
    >>> cv = sl.cross_validate(sl.LinearRegression(), x, x + np.cos(99 * x) / 10, grid={"l2": [0.01, 100]})
    >>> cv.best, cv.fold_errors.shape
    ({'l2': 0.01}, (2, 5))
    """
    refuse_tracers(model, grid, seed)
    cells = Grid(with_estimators_wrapped(model), None, grid)
    models = [as_model(cell) for cell in cells.models]
    validation = Validation(
        models,
        X,
        y,
        folds=folds,
        loss=loss,
        weights=weights,
        shuffle=shuffle,
        stratify=stratify,
        systematic=systematic,
        groups=groups,
        repeats=repeats,
        seed=seed,
        dtype=dtype,
        chunk_size=chunk_size,
        progress=progress,
    )
    bound = validation.bind(models)
    record, fitters = validation.run(bound, cells.labelled_axes(), cells.model_index, given=cells.given["model"])
    result = CrossValidation(record, Live(validation, bound, fitters, cells.axes, validation.functions(bound)))
    if needs_trial(validation.dtype, bound) and not _ran_in_float64(fitters, record.fitted_by):
        double = validation.first_fold_in_float64(models, cells.model_index)
        warn_if_apart(result.fold_errors[..., 0], double, _allowed_gap(result, double, validation), stacklevel=2)
    return result


def _ran_in_float64(first_fitters: list[Fitter], fitted_by: dict[str, int]) -> bool:
    fitters = {id(fitter): fitter for fitter in first_fitters}.values()
    return not any(fitter.uses_float32 for fitter in fitters) and set(fitted_by) <= {one.name for one in fitters}


def _allowed_gap(result: CrossValidation, double: np.ndarray, validation: Validation) -> np.ndarray:
    """A hundredth of the error, or the rounding of y's spread, or one decision on a knife's edge."""
    held = validation.splits.held[0]
    weights = validation.data.weights[held[held != UNUSED]]
    least = 1.5 * weights.max() / weights.sum() if result.loss == "zero_one" else 1e-10 * np.var(validation.data.y)
    return 0.01 * np.fmax(np.abs(double), np.abs(result.error)) + least
