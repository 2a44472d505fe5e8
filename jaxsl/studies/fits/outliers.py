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
    """Each value's z-score within its column, `(value - centre) / spread`. 0 in a constant column.

    Args:
        values: A vector, a matrix or a frame. The result has the same shape.
        method: `"mean"` uses the mean and the standard deviation (divisor n - 1), which outliers themselves inflate:
            among 10 values none can score 3. `"median"` uses the median and the median absolute deviation, scaled
            to match for Gaussian data; or the mean absolute deviation, where over half the values are equal.

    >>> scores([1, 2, 3]).tolist()
    [-1.0, 0.0, 1.0]
    """
    check_choice("method", method, ("mean", "median"))
    x, schema = read_features(values, "values")
    schema.refuse_text()
    if len(x) < 2:
        raise ValueError("values needs at least 2 rows to have a spread, got 1.")

    # Centring on the median leaves exact zeros in a constant column, where the mean would leave rounding. Scaling to
    # at most 1 keeps the squares from overflowing.
    deviations = x - np.median(x, axis=0)
    largest = np.abs(deviations).max(axis=0)
    deviations /= np.where(largest > 0, largest, 1)

    if method == "mean":
        spread = deviations.std(axis=0, ddof=1)
        deviations -= deviations.mean(axis=0)
    else:
        # Each factor makes its spread the standard deviation of Gaussian data.
        from_median = np.median(np.abs(deviations), axis=0) / scipy.special.ndtri(0.75)
        from_mean = np.abs(deviations).mean(axis=0) * np.sqrt(np.pi / 2)
        spread = np.where(from_median > 0, from_median, from_mean)
    return (deviations / np.where(spread > 0, spread, 1)).reshape(np.shape(values))


def flag(values: Any, k: float = 3.0, *, method: str = "mean") -> np.ndarray:
    """Mark the outliers: True where `abs(scores(values)) > k`. For rows of a matrix, add `.any(axis=1)`.

    >>> flag([1, 2, 3, 2, 1, 50], method="median").tolist()
    [False, False, False, False, False, True]
    """
    check_real("k", k, low=0, strict=True)
    return np.abs(scores(values, method=method)) > k


def flag_residuals(fit: Fit, X: Any, y: Any, k: float = 3.0, *, method: str = "mean") -> np.ndarray:
    """Mark the rows that a regression fits badly: `flag(y - fit.predict(X), k)`.

    A residual that is only rounding is never flagged.

    >>> import jaxsl as sl
    >>> X, y = np.arange(7.0)[:, None], [0, 1, 2, 30, 4, 5, 6]
    >>> np.flatnonzero(flag_residuals(sl.fit(sl.LinearRegression(), X, y), X, y, k=2)).tolist()
    [3]
    """
    if not isinstance(fit, Fit) or fit.model.is_classifier:
        raise ValueError("fit must be what jaxsl.fit returns for a regressor. A classifier has no residuals.")
    check_same_rows(X=X, y=y)
    predictions = fit.predict(X)
    residuals = read_numbers(y, "y", len(predictions)) - predictions

    # Scores ignore scale, so even the residuals of a perfect fit have outliers. Its rounding comes from the fit's own
    # precision over the range of the predictions, and from float64 at their size.
    rounding = 64 * max(np.finfo(fit.dtype).eps * np.ptp(predictions), np.finfo(float).eps * np.abs(predictions).max())
    return flag(residuals, k, method=method) & (np.abs(residuals) > rounding)
