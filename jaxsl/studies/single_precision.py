"""Tells whether float32 will do, by trying both precisions on a little of the problem."""

import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import numpy as np

from jaxsl.base.model import Model, tags_of

if TYPE_CHECKING:  # a single fit needs none of the engine
    from jaxsl.engine.record import Record
    from jaxsl.engine.run import Run

_TRIAL_REPLICATES = 64
TRIAL_ROWS = 2000


def needs_trial(dtype: str, models: Iterable[Model]) -> bool:
    return dtype == "float32" and not all(tags_of(one).ignores_dtype for one in models)


def tried_run(
    dtype: str,
    models: Iterable[Model],
    build: Callable[[str], "Run"],
    figures: Callable[["Record"], tuple[np.ndarray, np.ndarray]],
) -> "Run":
    """A study's run, after a trial if it needs one. `figures` gives its results, and how far each may be off."""
    run = build(dtype)
    if needs_trial(dtype, models):
        count = min(_TRIAL_REPLICATES, run.options.replicates)
        (found, _), (expected, allowed) = (figures(one.trial(count)) for one in (run, build("float64")))
        warn_if_apart(found, expected, allowed, stacklevel=3)
    return run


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
