"""Standard errors: over replicates from the tallies of their groups, and over test points."""

from collections.abc import Iterator

import jax
import numpy as np

from jaxsl.engine.tallies import AnyTally, Moments, merge, take


def total(groups: AnyTally) -> AnyTally:
    """The merge of all groups, by halves."""
    while (count := len(jax.tree.leaves(groups)[0])) > 1:
        groups = merge([take(groups, slice(count // 2)), take(groups, slice(count // 2, count))])
    return take(groups, 0)


def all_but_one(groups: AnyTally) -> AnyTally:
    """For each group, the merge of all the others. Subtracting it from the total would cancel under heavy tails."""
    count = len(jax.tree.leaves(groups)[0])
    if count == 2:
        return take(groups, [1, 0])
    half = count // 2
    other_pairs = all_but_one(merge([take(groups, slice(half)), take(groups, slice(half, count))]))
    everyone = np.arange(count)
    return merge([take(other_pairs, everyone % half), take(groups, (everyone + half) % count)])


def jackknife(estimate: np.ndarray, without: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The standard error of `estimate`, given its value without each group, and the groups' sizes.

    Groups may differ in size (Busing, Meijer and van der Leeden's delete-m jackknife). For a mean over groups of
    one, this is the usual `sd / sqrt(n)`.
    """
    present, n = sizes > 0, sizes.sum(axis=0)
    ratio = np.where(present, n / np.maximum(sizes, 1) - 1, 1)
    shift = np.where(present, ratio * (estimate - without), 0)
    centred = np.where(present, shift - (sizes * shift).sum(axis=0) / n, 0)
    groups = present.sum(axis=0)
    return np.where(groups > 1, np.sqrt((centred**2 / ratio).sum(axis=0) / groups), np.nan)


def resampled_means(groups: Moments, draws: int = 256, at_once: int = 64) -> Iterator[Moments]:
    """Counts and means over groups drawn with replacement, `at_once` draws to an array."""
    present = groups.n.reshape(len(groups.n), -1).any(axis=1)
    sums, rng = groups.n * groups.mean, np.random.default_rng(0)
    for _ in range(draws // at_once):
        times = rng.multinomial(present.sum(), present / max(present.sum(), 1), size=at_once).astype(float)
        n = np.tensordot(times, groups.n, axes=1)
        yield Moments(n, np.tensordot(times, sums, axes=1) / n, None)


def over_points(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weighted mean over the last axis. Points of weight 0 may hold anything."""
    return np.where(weights > 0, values * weights, 0).sum(axis=-1) / weights.sum(axis=-1)


def stderr_over_points(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The standard error of `over_points`, if the points are a random sample."""
    count = (weights > 0).sum(axis=-1)
    squares = weights * (values - over_points(values, weights)[..., None]) ** 2
    return np.sqrt(over_points(squares, weights) / weights.sum(axis=-1) * count / (count - 1))
