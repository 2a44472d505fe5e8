"""Cuts through sorted cases: by confidence, to reject; and by one feature, to classify."""

from typing import Any, NamedTuple

import numpy as np

from jaxsl.data.reading import encode, read_numbers, read_target, read_vector, read_weights
from jaxsl.data.row_order import check_same_rows
from jaxsl.decision.rule import action_costs, decide, error_probability, read_proba


class RejectionCurve(NamedTuple):
    """One entry for each distinct `P(error | x)`, from rejecting nothing to keeping only the surest cases."""

    reject_cost: np.ndarray
    """Cases whose `P(error | x)` is above this are rejected."""
    rejected: np.ndarray
    """The share of all cases that are rejected."""
    error: np.ndarray
    """The error rate among the others."""


class Threshold(NamedTuple):
    """Decide `above` where `x > value`, and otherwise `below`. An infinite `value` means always the same class."""

    value: float
    below: Any
    above: Any
    risk: float
    """The mean cost on the data."""


def rejection_curve(proba: Any, y: Any = None, weights: Any = None, classes: Any = None) -> RejectionCurve:
    """How the error rate falls as the least certain cases are rejected (Chow's rule).

    At each `reject_cost`, a case is rejected if its `P(error | x) = 1 - max(proba)` is above that.

    Args:
        proba: `(n, K)` posterior probabilities.
        y: The true class numbers, or labels if `classes` is given. Without `y`, the error is that which the
            probabilities themselves expect.
        weights: How many cases each row stands for.
        classes: The label of each column of `proba`.

    >>> curve = rejection_curve([[0.875, 0.125], [0.625, 0.375]], y=[0, 1])
    >>> curve.reject_cost.tolist(), curve.rejected.tolist(), curve.error.tolist()
    ([0.375, 0.125], [0.0, 0.5], [0.5, 0.0])
    """
    check_same_rows(proba=proba, y=y, weights=weights)
    proba = read_proba(proba)
    if proba.ndim != 2 or not len(proba):
        raise ValueError(f"proba must have shape (n, K) with at least one row, got {proba.shape}.")
    n, n_classes = proba.shape
    wrong = doubt = error_probability(proba)
    if y is not None:
        labels, classes = read_vector(y, "y", n), list(range(n_classes) if classes is None else classes)
        if len(classes) != n_classes or not set(labels.tolist()) <= set(classes):
            raise ValueError(f"y must hold class numbers 0..{n_classes - 1}, or give classes: one label per column.")
        wrong = decide(proba) != encode(labels, classes, "y")
    levels, totals = _running_totals(doubt, np.column_stack([np.ones(n), wrong]), read_weights(weights, n))
    kept, errors = totals[::-1].T  # from keeping every case to keeping the surest
    return RejectionCurve(levels[::-1], rejected=1 - kept / kept[0], error=errors / kept)


def best_threshold(x: Any, y: Any, costs: Any = None, weights: Any = None) -> Threshold:
    """Separate two classes by one feature: the cut with the least mean of `costs[true class, decided class]`.

    The cut lies midway between neighbouring values of `x`. Classes are in sorted order, and by default each error
    costs 1.

    >>> best_threshold([1, 2, 4, 5], ["salmon", "salmon", "bass", "bass"])
    Threshold(value=3.0, below='salmon', above='bass', risk=0.0)
    """
    check_same_rows(x=x, y=y, weights=weights)
    x = read_numbers(x, "x")
    y, labels = read_target(y, len(x), classify=True)
    if labels is None or len(labels) != 2:
        raise ValueError(f"A threshold separates two classes, but y holds {labels}.")
    weights = read_weights(weights, len(x))

    # `below[i, j]` is the cost of deciding `j` for all rows up to `values[i]`. Those above get the other class.
    values, below = _running_totals(x, action_costs(2, costs, None)[y], weights / weights.sum())
    risks = below + (below[-1] - below)[:, ::-1]  # by cut, and by the class below it
    cut, low = np.unravel_index(np.argmin(risks), risks.shape)
    value = np.inf
    if cut + 1 < len(values):
        # Halving first cannot overflow. Between adjacent floats the midpoint may round up, but must stay below.
        value = min(values[cut] / 2 + values[cut + 1] / 2, np.nextafter(values[cut + 1], -np.inf))
    return Threshold(float(value), labels[low], labels[1 - low], float(risks[cut, low]))


def _running_totals(keys: np.ndarray, columns: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct keys, and the columns' weighted sums over the rows up to and including each."""
    used = weights > 0
    levels, level_of = np.unique(keys[used], return_inverse=True)
    totals = [np.bincount(level_of, column * weights[used]) for column in columns[used].T]
    return levels, np.cumsum(totals, axis=1).T
