"""What to know before trusting a bias-variance study, in plain words."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxsl.plan.grid import Axis
from jaxsl.studies.statuses import MOST_LEFT_OUT, SEPARATED_NOTE, separated, status_notes
from jaxsl.studies.variance.diagnosis import advice_on_tails
from jaxsl.studies.variance.terms import heavy_tail_limit

if TYPE_CHECKING:
    from jaxsl.studies.variance.result import Study


class Doubts(NamedTuple):
    """The reasons for which a cell is unreliable."""

    left_out: np.ndarray
    heavy_tail: np.ndarray
    separated: np.ndarray

    @staticmethod
    def of(study: "Study", excluded: list[str]) -> "Doubts":
        return Doubts(
            np.asarray(study.used < (1 - MOST_LEFT_OUT) * study.replicates),
            np.asarray(study.largest_share > heavy_tail_limit(study.used)),
            separated(study.counts, study.loss, excluded),
        )


def notes(study: "Study", axes: Sequence[Axis], doubts: Doubts, observed: bool, settings: dict[str, Any]) -> list[str]:
    share = np.max(study.largest_share, where=doubts.heavy_tail, initial=0)
    taming = advice_on_tails(study, axes, doubts.heavy_tail) if doubts.heavy_tail.any() else ""
    applicable = [
        (True, "± is one standard error, from having finitely many replicates."),
        (
            study.test_stderr is not None,
            "test ± is the standard error of the error from having finitely many test points.",
        ),
        (
            settings.get("integrate_noise"),
            "The label noise is integrated exactly, so a replicate draws only the inputs and the learner's key.",
        ),
        (
            observed,
            "On real data the truth is unknown, so nothing can split bias from noise. Both standard errors hold for "
            "this one data set: another sample of rows would give other values.",
        ),
        *((True, note) for note in (*settings["source_notes"], *status_notes(study.counts, settings["exclude"]))),
        (
            doubts.left_out.any(),
            f"unreliable: over {MOST_LEFT_OUT:.0%} of a cell's fits were left out, and the rest are a biased sample.",
        ),
        (
            doubts.heavy_tail.any(),
            f"unreliable: one replicate carries up to {share:.1%} of a cell's variance. The variance is heavy-tailed "
            f"and may be infinite, so its standard error means little. {taming}",
        ),
        (doubts.separated.any(), SEPARATED_NOTE),
        (
            study.loss == "log" and np.isposinf(study.error).any(),
            "Where the error is infinite, some fit gave probability 0 to a class that can occur, so bias and variance "
            "are undefined. A fit that lacks a class does that: use stratify=True, or loss='brier'.",
        ),
        (
            study.loss == "poisson" and np.isposinf(study.error).any(),
            "Where the error is infinite, some fit predicted 0 or less, so bias and variance are undefined. Use "
            "PoissonRegression, or loss='squared'.",
        ),
        (
            "diversity" in study.details,
            "diversity is the members' spread about their ensemble. One member alone has the variance plus that.",
        ),
        (
            study.loss == "zero_one",
            "Under zero-one loss, variance is what scatter adds to the error, and can be negative. disagreement is "
            "the share of predictions that differ from the most common one.",
        ),
        (
            study.dropped_points.any(),
            f"Up to {study.dropped_points.max():,} test points had fewer than two usable fits, and were dropped.",
        ),
    ]
    return [note.strip() for applies, note in applicable if applies]
