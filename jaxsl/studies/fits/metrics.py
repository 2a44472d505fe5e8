"""Scores of predictions against the truth. Rows are matched by position, and weights are frequencies."""

from typing import Any

import numpy as np

from jaxsl.base.probabilities import check_probabilities
from jaxsl.data.reading import MAX_CLASSES, encode, read_features, read_numbers, read_vector, read_weights
from jaxsl.data.row_order import check_same_rows

__all__ = ["confusion_matrix", "error_rate", "log_loss", "mean_absolute_error", "mean_squared_error", "rmse"]


def mean_squared_error(y: Any, predicted: Any, weights: Any = None) -> float:
    """Score a regression by the mean of `(y - predicted)^2`.

    >>> mean_squared_error([1, 2], [1, 4]), mean_squared_error([1, 2], [1, 4], weights=[3, 1])
    (2.0, 1.0)
    """
    return _mean(_residuals(y, predicted, weights) ** 2, weights)


def rmse(y: Any, predicted: Any, weights: Any = None) -> float:
    """Score a regression in the units of `y`, by the root of the mean of `(y - predicted)^2`.

    >>> rmse([0, 0], [1, 7])
    5.0
    """
    return mean_squared_error(y, predicted, weights) ** 0.5


def mean_absolute_error(y: Any, predicted: Any, weights: Any = None) -> float:
    """Score a regression by the mean of `|y - predicted|`. For the share of wrong labels, use `error_rate`.

    >>> mean_absolute_error([0, 0], [1, -7])
    4.0
    """
    return _mean(np.abs(_residuals(y, predicted, weights)), weights)


def error_rate(y: Any, predicted: Any, weights: Any = None) -> float:
    """Score a classifier by the share of its labels that are wrong: the mean of `y != predicted`, or 1 - accuracy.

    >>> error_rate(["cat", "cat", "dog", "dog"], ["cat", "dog", "dog", "dog"])
    0.25
    """
    y, predicted = _labels(y, predicted, weights)
    return _mean(y != predicted, weights)


def log_loss(y: Any, proba: Any, weights: Any = None, *, classes: Any = None) -> float:
    """Score probabilities by their cross-entropy: the mean of `-log P(true class)`, in nats.

    Nothing is clipped, so a probability of 0 for the true class gives infinity.

    Args:
        proba: `(n, K)` probabilities, or for two classes `(n,)` for the second.
        classes: The labels of the columns, such as `fit.classes`. By default the sorted labels of `y`.

    >>> round(log_loss(["no", "yes"], [0.5, 0.5]), 4)  # log 2
    0.6931
    """
    check_same_rows(y=y, proba=proba, weights=weights)
    proba, schema = read_features(proba, "proba")
    y = _nonempty(read_vector(y, "y", len(proba)))
    proba = np.column_stack([1 - proba, proba]) if proba.shape[1] == 1 else proba
    if any(schema.levels):
        raise ValueError("proba must hold probabilities, not text.")
    check_probabilities("proba", proba)
    classes = _classes(classes, y)
    if len(classes) != proba.shape[1]:
        raise ValueError(
            f"proba is for {proba.shape[1]} classes, but there are {len(classes)} labels. Give classes=fit.classes."
        )
    with np.errstate(divide="ignore"):
        return _mean(-np.log(proba[np.arange(len(y)), encode(y, classes, "y")]), weights)


def confusion_matrix(y: Any, predicted: Any, weights: Any = None, *, classes: Any = None) -> np.ndarray:
    """Count which classes are taken for which: entry `[i, j]` is for the rows of class `i` that were called `j`.

    The classes are in the order of `classes`, or by default sorted.

    >>> confusion_matrix(["cat", "cat", "dog"], ["cat", "dog", "dog"]).tolist()
    [[1, 1], [0, 1]]
    """
    y, predicted = _labels(y, predicted, weights)
    classes = _classes(classes, np.concatenate([y, predicted]))
    k = len(classes)
    pairs = encode(y, classes, "y") * k + encode(predicted, classes, "predicted")
    return np.bincount(pairs, None if weights is None else read_weights(weights, len(y)), k * k).reshape(k, k)


def _nonempty(y: np.ndarray) -> np.ndarray:
    if not len(y):
        raise ValueError("y must have at least one row, got none.")
    return y


def _residuals(y: Any, predicted: Any, weights: Any) -> np.ndarray:
    check_same_rows(y=y, predicted=predicted, weights=weights)
    y = _nonempty(read_numbers(y, "y"))
    return y - read_numbers(predicted, "predicted", len(y))


def _labels(y: Any, predicted: Any, weights: Any) -> tuple[np.ndarray, np.ndarray]:
    check_same_rows(y=y, predicted=predicted, weights=weights)
    y = _nonempty(read_vector(y, "y"))
    predicted = read_vector(predicted, "predicted", len(y))
    if (y.dtype == object) != (predicted.dtype == object):
        raise ValueError("y and predicted must both hold numbers, or both hold text labels.")
    for name, labels in ("y", y), ("predicted", predicted):
        if labels.dtype.kind == "f" and (labels % 1).any():
            raise ValueError(f"{name} must hold class labels, but it is continuous. Give labels, not probabilities.")
    return y, predicted


def _classes(given: Any, labels: np.ndarray) -> list[Any]:
    classes = (np.unique(labels) if given is None else read_vector(given, "classes")).tolist()
    if len(set(classes)) < len(classes) or len(classes) > MAX_CLASSES:
        raise ValueError(f"classes must be distinct, and at most {MAX_CLASSES}; got {len(classes)}: {classes[:5]}...")
    if unknown := set(np.unique(labels).tolist()) - set(classes):
        raise ValueError(f"The label {min(unknown)!r} is not among classes, which are {classes[:20]}.")
    return classes


def _mean(losses: np.ndarray, weights: Any) -> float:
    """The weighted mean. Rows of weight 0 are dropped, since an infinite loss times 0 would be NaN."""
    weights = read_weights(weights, len(losses))
    return float(np.average(losses[weights > 0], weights=weights[weights > 0]))
