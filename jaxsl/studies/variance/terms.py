"""From the tallies of one source setting to its terms, standard errors and flags. NumPy throughout."""

from typing import Any, NamedTuple

import numpy as np

from jaxsl.base.source import TestSet
from jaxsl.decision.losses import Loss
from jaxsl.engine.tallies import Largest, Moments, Tallies, aligned
from jaxsl.studies.uncertainty import (
    all_but_one,
    jackknife,
    over_points,
    resampled_means,
    stderr_over_points,
    total,
    widened_for_bias,
    widened_for_skew,
)
from jaxsl.studies.variance.close_votes import own_bias


class Terms(NamedTuple):
    """One array per term, or `None` where the term is not known."""

    bias2: Any
    variance: Any
    noise: Any
    bias2_plus_noise: Any
    error: Any
    train_error: Any


class Estimates(NamedTuple):
    """Dicts by term, after the weights of the test points."""

    weights: Any
    pointwise: dict[str, Any]
    terms: dict[str, Any]
    without: dict[str, Any]
    """The terms without each group, on a first axis."""
    draws: dict[str, Any]
    """Those that jump, on resamples of the groups."""
    own_bias: dict[str, Any]
    """For those that jump, the size of the bias that the estimate itself may have."""


class Summary(NamedTuple):
    """Arrays with a first axis over cells. The first four are dicts by term."""

    terms: dict[str, Any]
    stderr: dict[str, Any]
    test_stderr: dict[str, Any]
    pointwise: dict[str, Any]
    central: Any
    counts: Any
    used: Any
    dropped_points: Any
    largest_share: Any
    worst_replicate: Any


def heavy_tail_limit(replicates: Any) -> Any:
    """The share of the variance above which one replicate shows a heavy tail: 1% at 100,000 replicates.

    With a finite fourth moment the largest share falls faster than `1 / sqrt(R)`, as the standard error assumes.
    At this limit, one replicate moves the variance by over two of a Gaussian's standard errors.
    """
    return np.sqrt(10 / np.maximum(replicates, 1))


@np.errstate(all="ignore")
def estimate(tallies: Tallies, test: TestSet, loss: Loss) -> Estimates:
    groups: Moments = tallies["predictions"]
    whole = total(groups)
    weights = np.where(_per_point(whole.n, test) >= 2, test.weights, 0)

    def split(moments: Moments) -> dict[str, np.ndarray]:
        terms = loss.split(moments, test.target, np.asarray(test.noise))
        return terms | {"bias2_plus_noise": terms["bias2"] + terms["noise"]}

    pointwise = split(whole)
    terms = {name: over_points(values, weights) for name, values in pointwise.items()}

    def variants(moments: Moments) -> dict[str, np.ndarray]:
        """The terms on other selections of the groups. A point left with too few fits keeps its full estimate."""
        thin = _per_point(moments.n, test, axes=2) < 2
        return {
            name: over_points(np.where(thin, pointwise[name], values) if thin.any() else values, weights)
            for name, values in split(moments).items()
        }

    def resample(moments: Moments) -> dict[str, np.ndarray]:
        """A bootstrap adds its noise to that of the estimate, so it flips modes that are not close, and overstates
        the error of the split up to 1.7 times. The flips are therefore taken from noise of half the variance. Their
        number is in proportion to the noise's spread, which is what their effect is scaled back up by.
        """
        found, nearer = variants(moments), moments._replace(mean=whole.mean + (moments.mean - whole.mean) * 0.5**0.5)
        shift = terms["bias2"] + (variants(nearer)["bias2"] - terms["bias2"]) * 2**0.25 - found["bias2"]
        signs = {"bias2": 1, "bias2_plus_noise": 1, "variance": -1}
        return {name: found[name] + signs.get(name, 0) * shift for name in loss.jumps}

    resamples = [resample(moments) for moments in resampled_means(groups)] if loss.jumps else []
    draws = {name: np.concatenate([resample[name] for resample in resamples]) for name in loss.jumps}
    bias = {}
    if loss.jumps:
        bias = own_bias(groups, loss.central(whole), np.asarray(test.target), weights, draws["bias2"].std(axis=0))
    without = variants(all_but_one(groups))
    if "noise" in tallies:  # the predictions are means over the label noise, whose own variance comes on top
        from_noise = total(tallies["noise"]).value / whole.n
        others = all_but_one(tallies["noise"]).value / (whole.n - groups.n)
        added = from_noise, over_points(from_noise, weights), over_points(others, weights)
        for part, values in zip((pointwise, terms, without), added, strict=True):
            part.update(variance=part["variance"] + values, error=part["error"] + values)
    if "diversity" in tallies:
        diversity, others = total(tallies["diversity"]).mean, all_but_one(tallies["diversity"])
        found = (
            diversity,
            over_points(diversity, weights),
            over_points(np.where(others.n > 0, others.mean, diversity), weights),
        )
        for part, values in zip((pointwise, terms, without), found, strict=True):
            part.update(diversity=values, member_variance=part["variance"] + values)
    return Estimates(weights, pointwise, terms, without=without, draws=draws, own_bias=bias)


def difference(first: Estimates, second: Estimates) -> Estimates:
    """The first estimates less the second, which come from the same replicates. It has no pointwise terms."""

    def less(a: dict[str, Any], b: dict[str, Any]) -> dict[str, Any]:
        return {name: a[name] - b[name] for name in a}

    draws, bias = less(first.draws, second.draws), {}
    for name, gap in draws.items():
        # The biases may have either sign, so their sizes add. But cells that vote alike make the same mistakes, so
        # the sum is reduced by the factor by which pairing reduces the resamples' spread.
        unpaired = np.hypot(first.draws[name].std(axis=0), second.draws[name].std(axis=0))
        bias[name] = (first.own_bias[name] + second.own_bias[name]) * np.fmin(gap.std(axis=0) / unpaired, 1)
        bias[name] = np.where(gap.any(axis=0), bias[name], 0)
    terms, without = less(first.terms, second.terms), less(first.without, second.without)
    return Estimates(first.weights, {}, terms, without=without, draws=draws, own_bias=bias)


def standard_errors(found: Estimates, sizes: np.ndarray) -> dict[str, Any]:
    """From having finitely many replicates, in groups of these sizes."""
    stderr = {name: jackknife(found.terms[name], values, sizes) for name, values in found.without.items()}
    stderr |= {
        name: widened_for_bias(values.std(axis=0, ddof=1), found.own_bias[name]) for name, values in found.draws.items()
    }
    stderr = {name: np.where(sizes.sum(axis=0) > 2, values, np.nan) for name, values in stderr.items()}
    return stderr | {"noise": np.where(np.isnan(found.terms["noise"]), np.nan, 0.0)}


@np.errstate(all="ignore")
def summarise(tallies: Tallies, test: TestSet, loss: Loss) -> Summary:
    whole, train, worst = (total(tallies[name]) for name in ("predictions", "train_error", "worst"))
    found = estimate(tallies, test, loss)
    weights, pointwise, terms = found.weights, found.pointwise, found.terms
    stderr = standard_errors(found, tallies["train_error"].n)
    if loss.squares_the_mean:
        stderr["bias2"] = widened_for_skew(stderr["bias2"], tallies["predictions"], whole, weights)
        stderr["bias2_plus_noise"] = stderr["bias2"]
    unknown = np.full(train.n.shape, np.nan)
    test_stderr = {name: stderr_over_points(v, weights) if test.random else unknown for name, v in pointwise.items()}
    terms["train_error"] = np.where(train.n > 0, train.mean, np.nan)
    stderr["train_error"] = np.sqrt(train.squares / (train.n - 1) / train.n)
    pointwise = {name: np.where(weights > 0, values, np.nan) for name, values in pointwise.items()}
    if test.observed:
        for part in terms, stderr, test_stderr, pointwise:
            part.update({name: np.full_like(part[name], np.nan) for name in ("bias2", "noise")})

    central = loss.central(whole)
    return Summary(
        terms,
        stderr,
        test_stderr,
        pointwise,
        np.where(aligned(weights > 0, central), central, np.nan),
        counts=np.rint(tallies["status"].value.sum(axis=0)).astype(int),
        used=train.n.astype(int),
        dropped_points=((weights == 0) & (test.weights > 0)).sum(axis=-1),
        worst_replicate=np.where(worst.found, worst.replicate.astype(int), -1),
        largest_share=_largest_share(tallies, whole, loss, weights, terms["variance"]),
    )


def _per_point(n: np.ndarray, test: TestSet, axes: int = 1) -> np.ndarray:
    """Counts as `(*leading axes, points)`. They are stored with an axis of length 1 where they do not vary."""
    return np.broadcast_to(n.reshape(*n.shape[:axes], -1), (*n.shape[:axes], len(test.x)))


def _largest_share(
    tallies: Tallies, whole: Moments, loss: Loss, weights: np.ndarray, variance: np.ndarray
) -> np.ndarray:
    """The most that one replicate adds to the variance, among each group's replicate of largest test error."""
    worst: Largest = tallies["worst"]
    added = over_points(np.nan_to_num(loss.share(worst.values, whole), nan=0, posinf=np.inf), weights)
    if "noisiest" in tallies:
        added = np.maximum(added, tallies["noisiest"].score / whole.n[..., 0])
    size = np.nan_to_num(loss.central(whole) ** 2).reshape(len(variance), -1).mean(axis=1)
    mere_rounding = variance <= 1e-24 * size
    share = np.where(worst.found, added, 0).max(axis=0) / variance
    return np.where(mere_rounding, 0, np.where(np.isposinf(variance), 1, share))
