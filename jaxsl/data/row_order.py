"""Refuses arguments whose rows, which are always matched by position, were not meant to be."""

import itertools
from typing import Any

import numpy as np

_RIGHT_ORDER = (
    "The arguments seem to be in the order that train_test_split returns: X_train, X_test, y_train, y_test. "
    "Write Resampled(X_train, y_train, X_test, y_test)."
)


def check_same_rows(**arguments: Any) -> None:
    """Raise if the indexes of two pandas objects say that position pairs the wrong rows.

    They must be equal, unless one is the default `0..n-1`, which names no rows, and the other is no reordering of it.
    """
    indexes = [(name, index) for name, data in arguments.items() if (index := _index(data)) is not None]
    for (name, index), (other_name, other) in itertools.combinations(indexes, 2):
        if len(index) != len(other) or index.equals(other):  # the readers explain a wrong length
            continue
        is_reordering = index.nlevels == other.nlevels and index.isin(other).all() and other.isin(index).all()
        if not is_reordering and (_is_default(index) or _is_default(other)):
            continue
        pairs = zip(index.tolist(), other.tolist(), strict=True)
        if differing := next(((row, a, b) for row, (a, b) in enumerate(pairs) if repr(a) != repr(b)), None):
            row, label, other_label = differing
            remedy = "call .sort_index() on both" if is_reordering else "join them in one frame before dropping rows"
            raise ValueError(
                f"{name} and {other_name} have different indexes: row {row} is labelled {label!r} in one and "
                f"{other_label!r} in the other, but rows are matched by position. To match them by label, {remedy}. "
                "If position is what you mean, call .reset_index(drop=True) on both."
            )


def _is_default(index: Any) -> bool:
    return index.dtype.kind in "iu" and np.array_equal(index, np.arange(len(index)))


def check_split_order(X: Any, y: Any, X_test: Any, y_test: Any) -> None:
    """Raise if these are really `X_train, X_test, y_train, y_test`. Four equally long vectors may give no sign."""
    try:
        arrays = [data if hasattr(data, "shape") else np.asarray(data) for data in (X, y, X_test, y_test)]
    except ValueError:  # ragged rows, which the readers explain
        return
    rows = [array.shape[:1] for array in arrays]
    if not all(rows) or rows[:2] != rows[2:]:
        return
    kinds = [np.asarray(array).dtype.kind for array in arrays]
    labels = [_labels(data) for data in (X, X_test, y, y_test)]
    if (
        rows[0] != rows[1]
        or _in_pairs(*map(_columns, arrays))
        or (None not in labels and _in_pairs(*labels))
        or _in_pairs(*(kind in "biuf" for kind in kinds))  # numbers, and then text
    ):
        raise ValueError(_RIGHT_ORDER)
    # Whole numbers in both test arguments alone are unusual, but they can be meant.
    if _in_pairs(*kinds):
        raise ValueError(f"{_RIGHT_ORDER} If the order is right, give X and X_test the same dtype.")


def _in_pairs(first: Any, second: Any, third: Any, fourth: Any) -> bool:
    return first == second and third == fourth and first != third


def _index(data: Any) -> Any:
    """A pandas index, or `None`. A list's `index` is a method."""
    index = getattr(data, "index", None)
    return index if hasattr(index, "nlevels") else None


def _labels(data: Any) -> list[Any] | None:
    return None if (index := _index(data)) is None else index.tolist()


def _columns(array: Any) -> tuple[Any, ...]:
    """What two parts of one table have in common: the shape of a row, and the names of its entries."""
    return array.shape[1:], list(array.columns) if hasattr(array, "columns") else getattr(array, "name", None)
