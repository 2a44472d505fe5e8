"""Notices arguments whose rows, which are always matched by position, were probably not meant to be."""

import inspect
import itertools
import warnings
from typing import Any

import numpy as np

_RIGHT_ORDER = (
    "The arguments seem to be in the order that train_test_split returns: X_train, X_test, y_train, y_test. "
    "Write Resampled(X_train, y_train, X_test, y_test)."
)


def warn_if_reordered(**arguments: Any) -> None:
    """Warn if two frames or series have the same index labels in different orders, which pandas would align."""
    indexes = [(name, index) for name, data in arguments.items() if (index := _index(data)) is not None]
    for (name, index), (other_name, other) in itertools.combinations(indexes, 2):
        comparable = len(index) == len(other) and index.nlevels == other.nlevels
        if comparable and not index.equals(other) and index.isin(other).all() and other.isin(index).all():
            _warn(
                f"{name} and {other_name} have the same index labels in different orders, and their rows are matched "
                "by position. To match them by label, call .sort_index() on both. If position is what you mean, "
                "call .reset_index(drop=True) on both."
            )
            return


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
        _warn(f"{_RIGHT_ORDER} If the order is right, give X and X_test the same dtype.")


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


def _warn(message: str) -> None:
    """Point at the user's own line. Python shows a warning once per line, so one of ours would hide later cases."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("jaxsl.", "equinox.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
