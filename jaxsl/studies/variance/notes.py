"""A bias-variance study in plain words: what its cells suffer from, and what to know before trusting it."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxsl.studies.shared.statuses import MOST_LEFT_OUT, SEPARATED_NOTE, separated, status_notes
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


def diagnose(study: "Study", model_axes: tuple[int, ...], best: np.ndarray) -> np.ndarray:
    """Whether bias or variance is over twice the other, and larger by over two standard errors.

    On real data, bias is known only as the excess over the least biased cell. That can show a cell to underfit,
    but it shows one to overfit only if another cell has a lower error. The `best` cells are cleared of a
    fault that a simpler or more flexible one has less of, since that remedy was tried and did harm.
    """

    def least(values: Any) -> np.ndarray:
        return np.fmin.reduce(values, axis=model_axes, keepdims=True)

    known = np.zeros(study.shape, dtype=bool) if study.bias2 is None else ~np.isnan(study.bias2)
    bias: Any = np.where(
        known, study.bias2 if known.any() else 0, study.bias2_plus_noise - least(study.bias2_plus_noise)
    )
    margin = 2 * np.hypot(study.stderr.bias2_plus_noise, study.stderr.variance)
    with np.errstate(invalid="ignore"):
        underfit = (bias > np.maximum(2 * study.variance, 0)) & (bias - study.variance > margin)
        clear = (study.variance - bias > margin) | study.unreliable
        overfit = (study.variance > np.maximum(2 * bias, 0)) & clear
        underfit &= ~best | ~(bias - least(bias) > np.maximum(margin, bias / 2))
        overfit &= ~best | (known & ~(study.variance > least(study.variance)))
    return np.where(underfit, "underfits", np.where(overfit, "overfits", ""))


def reading(diagnosis: np.ndarray, names: list[str]) -> str:
    advice = {
        "underfits": "Bias dominates (underfitting){}. Flexibility, or a smaller penalty, lowers it.",
        "overfits": "Variance dominates (overfitting){}. More rows, a simpler model or a larger penalty lower it.",
    }
    sentences = []
    for kind, sentence in advice.items():
        if found := [name for name, own in zip(names, diagnosis.flat, strict=True) if own == kind]:
            listed = "; ".join(found) if len(found) <= 4 else f"{len(found)} cells, from {found[0]} to {found[-1]}"
            sentences.append(sentence.format(f" at {listed}" if listed else ""))
    return " ".join(sentences)


def notes(study: "Study", doubts: Doubts, observed: bool, settings: dict[str, Any]) -> list[str]:
    share = np.max(study.largest_share, where=doubts.heavy_tail, initial=0)
    applicable = [
        (True, "± is one standard error, from having finitely many replicates."),
        (
            study.test_stderr is not None,
            "test ± is the standard error of the error from having finitely many test points.",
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
            "and may be infinite, so its standard error means little. A penalty, a simpler model or more training "
            "rows would tame it.",
        ),
        (doubts.separated.any(), SEPARATED_NOTE),
        (
            study.loss == "log" and np.isposinf(study.error).any(),
            "Where the error is infinite, some fit gave probability 0 to a class that can occur, so bias and variance "
            "are undefined. A fit that lacks a class does that: use stratify=True, or loss='brier'.",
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
    return [note for applies, note in applicable if applies]
