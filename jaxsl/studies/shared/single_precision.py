"""Tells whether float32 will do, by trying both precisions on a little of the problem."""

import warnings

import numpy as np

TRIAL_REPLICATES = 64
TRIAL_ROWS = 2000


def warn_if_apart(single: np.ndarray, double: np.ndarray, allowed: np.ndarray | float, stacklevel: int) -> None:
    """Entries that float64 itself cannot give are passed over."""
    with np.errstate(invalid="ignore"):
        apart = np.isfinite(double) & np.isfinite(allowed) & ~(np.abs(single - double) <= allowed)
    if apart.any():
        warnings.warn(
            "This problem is too ill-conditioned for float32: on a trial, its results differ from those of float64 "
            "by more than rounding should allow. Use dtype='float64'.",
            stacklevel=stacklevel + 1,
        )
