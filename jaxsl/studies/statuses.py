"""What a study makes of its fits' statuses."""

from collections.abc import Collection

import numpy as np

from jaxsl.base.status import Status

MOST_LEFT_OUT = 0.01
SEPARATED_NOTE = "unreliable: separated fits enter the loss, and their probabilities depend on when the solver stopped."

Counts = dict[Status, np.ndarray]


def status_counts(counts: np.ndarray) -> Counts:
    return {status: counts[..., status.code] for status in Status}


def separated(counts: Counts, loss: str, excluded: Collection[str] = ()) -> np.ndarray:
    """The cells in which the probabilities of separated fits enter the result."""
    return np.asarray((counts[Status.SEPARATED] > 0) & (Status.SEPARATED not in excluded and loss in ("log", "brier")))


def status_notes(counts: Counts, excluded: Collection[str] | None = None) -> list[str]:
    """A line for each status that needs one. With `excluded`, it says whether those fits were kept."""

    def fate(status: Status) -> str:
        return "" if excluded is None else ", left out" if status in excluded else ", kept"

    seen = [status for status, count in counts.items() if status is not Status.CONVERGED and count.any()]
    return [f"{status}: {counts[status].sum():,} fits{fate(status)}. {status.advice}" for status in seen]
