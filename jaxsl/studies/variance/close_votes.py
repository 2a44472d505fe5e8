"""How far close votes can put the zero-one terms from their true values, beyond what resampling shows.

The terms are measured from the class that most fits predict. Where the vote is close, finitely many replicates may
elect the wrong class. Over many test points these mistakes need not cancel, so the estimate has a bias of its own.
The functions here bound that bias, for the standard errors to allow for. docs/definitions.md gives the formulas.
"""

from typing import NamedTuple

import numpy as np
import scipy

from jaxsl.engine.tallies import Moments

_CLOSE = 2.0
"""A lead of fewer standard errors than this could be chance."""

_SUSPECT = 3.0
"""A lead of more standard errors than this is almost never chance, even among many test points."""

_QUARTER = np.sqrt(3)
"""A quarter of the replicates has four times the variance of all: that of all, and three times as much again."""


class Contests(NamedTuple):
    """The vote between the leading class and each class, with the axes `(cells, points, classes)`."""

    lead: np.ndarray
    """The lead in standard errors. Infinite for the leader itself, and where the vote never varies."""
    stderr: np.ndarray
    """The standard error of the difference between the two shares of the vote."""
    noise: np.ndarray
    """What each group of replicates adds to `lead`, on a first axis. The squares sum to 1."""


def own_bias(
    groups: Moments, mode: np.ndarray, target: np.ndarray, weights: np.ndarray, spread: np.ndarray
) -> dict[str, np.ndarray]:
    """Return, by term, the size of the bias to allow for in each cell's estimate.

    `groups` tallies the votes, `mode` is the leading class as one-hot, and `weights` are those of the test points.
    `spread` is the standard deviation of `bias2` over resamples.
    """
    contests = _contests(groups, mode)
    shares = (weights / weights.sum(axis=-1, keepdims=True))[..., None]
    # What bias2 would gain, and variance lose, if this class were the true mode.
    stakes = shares * ((mode * target).sum(axis=-1, keepdims=True) - target)
    (drift, suspect), tied = _from_one_sided_votes(contests, stakes), _from_tied_votes(contests, stakes)
    # Only wrong modes move bias2, so its interval need not reach far past the value that undoing every suspect vote
    # would give. The spread takes it part of the way there. Variance moves with the error as well.
    bias2 = np.maximum(np.clip(suspect - 1.5 * spread, 0, drift), tied)
    variance = np.maximum(np.minimum(suspect, drift), tied)
    disagreement = _from_lucky_leaders(contests, shares)
    return {"bias2": bias2, "bias2_plus_noise": bias2, "variance": variance, "disagreement": disagreement}


def _contests(groups: Moments, mode: np.ndarray) -> Contests:
    n, votes = groups.n, groups.mean
    if votes.ndim > mode.ndim + 1:  # partitions tally their mean vote and then its variance, on a last axis
        n, votes = n[..., 0], votes[..., 0]
    margins = (votes * mode).sum(axis=-1, keepdims=True) - votes
    sizes = n / np.maximum(n.sum(axis=0), 1)
    margin = (sizes * margins).sum(axis=0)
    deviations = sizes * (margins - margin)
    stderr = np.sqrt((deviations**2).sum(axis=0))
    varies = stderr > 1e-12
    divisor = np.where(varies, stderr, np.inf)
    return Contests(np.where(varies, margin / divisor, np.inf), stderr, deviations / divisor)


def _summed(values: np.ndarray) -> np.ndarray:
    return values.sum(axis=(-2, -1))


def _from_one_sided_votes(contests: Contests, stakes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The bias when most close votes lean the same way, so that chance overturns more in one direction.

    It falls as `1 / sqrt(R)`. So a quarter of the replicates has twice as much, and their expected estimate less the
    full one reveals it. That overshoots where few votes were in fact overturned, so a cap is returned with it: what
    is at stake in the votes that could have been overturned in that direction.
    """
    drift = _summed(stakes * scipy.special.ndtr(-contests.lead / _QUARTER))
    suspect = (contests.lead < _SUSPECT) & (stakes * drift[:, None, None] < 0)
    # The drift is doubled because it comes out lowest just when the most votes were overturned.
    return 2 * np.abs(drift), _summed(np.abs(stakes) * suspect)


def _from_tied_votes(contests: Contests, stakes: np.ndarray) -> np.ndarray:
    """The bias when votes pile up at a tie. Fewer replicates then give the same estimate, so they reveal nothing."""
    close = stakes * (contests.lead < _CLOSE)
    at_stake = _summed(np.abs(close))
    # Any boundary between classes has close votes, whose mistakes cancel. They are spread evenly, so the next band
    # of leads, which is twice as wide, holds twice as much. Only the excess over that is a pile.
    next_band = _summed(np.abs(stakes) * ((contests.lead >= _CLOSE) & (contests.lead < 3 * _CLOSE)))
    piled = np.maximum(1 - next_band / 2 / at_stake, 0)

    # Ties fall both ways, so the side with less at stake limits how much of the other can be due to them. If test
    # points vote independently the sides are equal. If they vote together, all can fall one way.
    sides = _summed(np.maximum(close, 0)), _summed(np.maximum(-close, 0))
    correlation = np.minimum((_summed(close * contests.noise) ** 2).sum(axis=0) / at_stake**2, 0.9)
    lopsided = scipy.special.ndtr(_CLOSE * np.sqrt(correlation / (1 - correlation)))
    one_more_vote = np.abs(close).max(axis=(-2, -1))
    limit = (np.minimum(*sides) + one_more_vote) * lopsided / (1 - lopsided)
    return np.where(at_stake > 0, piled * np.minimum(np.maximum(*sides), limit), 0)


def _from_lucky_leaders(contests: Contests, shares: np.ndarray) -> np.ndarray:
    """The bias of `disagreement`. The class that leads a close vote was probably lucky, so its share is overstated.

    This too is the expected change from keeping a quarter of the replicates: the mean of `max(noise - lead, 0)`.
    """
    z = np.minimum(contests.lead / _QUARTER, 10)
    overshoot = np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi) - z * scipy.special.ndtr(-z)
    drift = _summed(shares * _QUARTER * contests.stderr * np.where(z < 10, overshoot, 0))
    return 1.25 * drift  # at a tie, the luckier the leaders were, the smaller the drift comes out
