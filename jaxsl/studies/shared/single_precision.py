"""Tells whether float32 will do, by trying both precisions on a little of the problem."""

import warnings
from collections.abc import Callable

import numpy as np

from jaxsl.engine.record import Record
from jaxsl.studies.shared.run import Plan, Work

_TRIAL_REPLICATES = 64
TRIAL_ROWS = 2000


def try_both_precisions(
    plan: Plan, single: Work, double: Work, figures: Callable[[Record], tuple[np.ndarray, np.ndarray]]
) -> None:
    """For a study over training sets. `figures` gives its results, and by how much each may be off."""
    (found, _), (expected, allowed) = (figures(plan.trial(work, _TRIAL_REPLICATES)) for work in (single, double))
    warn_if_apart(found, expected, allowed, stacklevel=3)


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
