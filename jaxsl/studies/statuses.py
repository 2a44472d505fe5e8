"""What a study makes of its fits' statuses, and when it calls a cell unreliable."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from jaxsl.base.status import Status

MOST_LEFT_OUT = 0.01
"""The share of a cell's replicates that may be left out. Those that fail are seldom typical, so the rest are biased."""

_SEPARATED = "separated fits enter the loss, and their probabilities depend on when the solver stopped."

Counts = dict[Status, np.ndarray]
"""The number of fits in each cell, by status."""


class Doubts(NamedTuple):
    """The reasons for which a cell can be unreliable. Each is a mask over the cells."""

    left_out: np.ndarray
    heavy_tail: np.ndarray
    separated: np.ndarray

    def cells(self) -> np.ndarray:
        """Mark the cells that have any of the reasons."""
        return np.asarray(self.left_out | self.heavy_tail | self.separated)

    def notes(self, *, left_out: str, heavy_tail: str = "", separated: str = _SEPARATED) -> list[str]:
        """A note for each reason that some cell has. The arguments word the reasons."""
        reasons = zip(self, (left_out, heavy_tail, separated), strict=True)
        return [f"unreliable: {wording}".strip() for cells, wording in reasons if cells.any()]


def status_counts(tallied: np.ndarray) -> Counts:
    """The counts by status, from a tally in floats whose last axis runs over the statuses' codes."""
    counts = np.rint(tallied).astype(int)
    return {status: counts[..., status.code] for status in Status}


def status_notes(counts: Counts, excluded: Collection[str] | None = None) -> list[str]:
    """A note for each status seen, other than `converged`. With `excluded`, it says whether those fits were kept."""
    notes = []
    for status, count in counts.items():
        if status is Status.CONVERGED or not count.any():
            continue
        fate = ""
        if excluded is not None:
            fate = ", left out" if status in excluded else ", kept"
        notes.append(f"{status}: {count.sum():,} fits{fate}. {status.advice}")
    return notes


def many_left_out(used: np.ndarray, replicates: int) -> np.ndarray:
    """Mark the cells that could use too few of the replicates."""
    return np.asarray(used < (1 - MOST_LEFT_OUT) * replicates)


def heavy_tailed(largest_share: np.ndarray, used: np.ndarray) -> np.ndarray:
    """Mark the cells where one of `R` replicates carries over `sqrt(10 / R)` of the variance: 1% at 100,000.

    With a finite fourth moment the largest share falls faster than `1 / sqrt(R)`, as the standard error assumes.
    At this limit, one replicate moves the variance by over two of a Gaussian's standard errors.
    """
    return np.asarray(largest_share > np.sqrt(10 / np.maximum(used, 1)))


def keeps_separated(counts: Counts, excluded: Collection[str] = (), loss: str | None = None) -> np.ndarray:
    """Mark the cells whose results depend on separated fits.

    Such a fit has no optimum, so its coefficients and probabilities depend on when the solver stopped. Its predicted
    classes do not, so of the losses only those of probabilities count. Without a `loss`, every such fit counts.
    """
    matters = Status.SEPARATED not in excluded and loss in (None, "log", "brier")
    return np.asarray((counts[Status.SEPARATED] > 0) & matters)
