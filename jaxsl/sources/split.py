"""One seeded division of the rows into a training set and a test set."""

import math
from collections.abc import Mapping, Set, Sized
from numbers import Integral
from typing import Any

import numpy as np

from jaxsl.data.checks import check_real, check_seed, check_whole
from jaxsl.data.reading import encode, read_classes, read_vector
from jaxsl.data.row_order import check_same_rows
from jaxsl.runtime.precision import refuse_tracers


def train_test_split(*arrays: Any, test_size: float = 0.25, stratify: Any = None, seed: int = 0) -> list[Any]:
    """`[a_train, a_test, b_train, b_test, ...]`, with the rows of each part in a random order.

    Args:
        arrays: Equally long lists, arrays or frames, matched by position. Each keeps its type.
        test_size: A share of the rows, rounded up, or a whole number of them.
        stratify: Class labels, such as `y`, whose proportions both parts should keep.

    >>> x_train, x_test, y_train, y_test = train_test_split([1, 2, 3, 4], ["a", "b", "c", "d"])
    >>> len(x_train), len(y_test)
    (3, 1)
    """
    refuse_tracers(arrays)
    lengths = [np.shape(array)[:1] if hasattr(array, "shape") else _length(array) for array in arrays]
    if len(set(lengths)) != 1 or not lengths[0] or (n := lengths[0][0]) < 2:
        found = [length[0] if length else None for length in lengths]
        raise ValueError(f"Give lists, arrays or frames that are equally long, with 2 rows or more; got {found} rows.")
    check_same_rows(**{f"argument {i + 1}": array for i, array in enumerate(arrays)}, stratify=stratify)
    if not isinstance(test_size, Integral):
        check_real("test_size, as a share,", test_size, low=0, high=1, strict=True)
        test_size = math.ceil(round(test_size * n, 9))
    n_test = check_whole("test_size, in rows,", test_size, low=1, high=n - 1)
    order = np.random.default_rng(check_seed(seed)).permutation(n)
    is_test = np.arange(n) < n_test
    if stratify is not None:
        labels = read_vector(stratify, "stratify", n)
        by_class = np.argsort(encode(labels, read_classes(labels, "stratify"), "stratify")[order], kind="stable")
        # Evenly spaced places among the rows sorted by class give each class its share, to within one row.
        is_test = np.isin(np.arange(n), by_class[(2 * np.arange(n_test) + 1) * n // (2 * n_test)])
    return [_take(array, rows) for array in arrays for rows in (order[~is_test], order[is_test])]


def _length(array: Any) -> tuple[int, ...]:
    return (len(array),) if isinstance(array, Sized) and not isinstance(array, str | Mapping | Set) else ()


def _take(array: Any, rows: np.ndarray) -> Any:
    if type(array).__module__.startswith("pyarrow"):
        return array.take(rows)
    if hasattr(array, "shape"):
        return getattr(array, "iloc", array)[rows]
    return [array[row] for row in rows]
