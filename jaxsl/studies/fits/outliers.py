"""Flags values that lie far from the rest. Nothing here drops a row."""

from typing import Any

import numpy as np
import scipy

from jaxsl.data.checks import check_choice, check_real
from jaxsl.data.reading import read_features, read_numbers
from jaxsl.data.row_order import check_same_rows
from jaxsl.studies.fits.result import Fit

__all__ = ["flag", "flag_residuals", "scores"]


def scores(values: Any, *, method: str = "mean") -> np.ndarray:
    """Each value's signed distance from the centre of its column, in standard deviations. 0 in a constant column.

    Args:
        values: A vector, a matrix or a frame. The result has the same shape.
        method: `"mean"` uses the mean and the standard deviation (divisor n - 1), which outliers themselves inflate:
            among 10 values none can score 3. `"median"` uses the median and the median absolute deviation, scaled
            to match for Gaussian data; or the mean absolute deviation, where over half the values are equal.
    """
    check_choice("method", method, ("mean", "median"))
    x, schema = read_features(values, "values")
    schema.refuse_text()
    if len(x) < 2:
        raise ValueError("values needs at least 2 rows to have a spread, got 1.")
    gaps = x - np.median(x, axis=0)  # exactly 0 in a constant column
    reach = np.abs(gaps).max(axis=0)
    gaps /= np.where(reach > 0, reach, 1)
    if method == "mean":
        gaps, spread = gaps - gaps.mean(axis=0), gaps.std(axis=0, ddof=1)
    else:
        spread = np.median(np.abs(gaps), axis=0) / scipy.special.ndtri(0.75)
        spread = np.where(spread > 0, spread, np.abs(gaps).mean(axis=0) * np.sqrt(np.pi / 2))
    return (gaps / np.where(spread > 0, spread, 1)).reshape(np.shape(values))


def flag(values: Any, k: float = 3.0, *, method: str = "mean") -> np.ndarray:
    """True where a value's `scores` entry is beyond `k` either way. For rows of a matrix, add `.any(axis=1)`.

    >>> flag([1, 2, 3, 2, 1, 50], method="median").tolist()
    [False, False, False, False, False, True]
    """
    check_real("k", k, low=0, strict=True)
    return np.abs(scores(values, method=method)) > k


def flag_residuals(fit: Fit, X: Any, y: Any, k: float = 3.0, *, method: str = "mean") -> np.ndarray:
    """`flag` for each row's residual under a regression fit. A residual that is only rounding is never flagged."""
    if not isinstance(fit, Fit) or fit.model.is_classifier:
        raise ValueError("fit must be what jaxsl.fit returns for a regressor. A classifier has no residuals.")
    check_same_rows(X=X, y=y)
    predictions = fit.predict(X)
    y = read_numbers(y, "y", len(predictions))
    rounding = 64 * max(np.finfo(fit.dtype).eps * np.ptp(predictions), np.finfo(float).eps * np.abs(predictions).max())
    return flag(y - predictions, k, method=method) & (np.abs(y - predictions) > rounding)
