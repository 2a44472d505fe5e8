"""The least error and risk that any rule can have on a known problem."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
import scipy
from jaxtyping import PRNGKeyArray

from jaxsl.base.source import Source, TestSet, offers_of
from jaxsl.data.checks import check_seed, check_whole
from jaxsl.decision.rule import action_costs, conditional_risk
from jaxsl.runtime.compiled import call_compiled
from jaxsl.runtime.memory import check_room
from jaxsl.runtime.precision import full_precision, refuse_tracers

DRAWS = 500_000
_BATCH_ENTRIES = 2**18


class Estimate(NamedTuple):
    """A number with its standard error."""

    value: float
    stderr: float
    method: str
    """`"closed form"`, `"Monte Carlo"`, or `"test points"` for the exact mean over a problem's fixed test points."""


def bayes_error(problem: Source, *, draws: int = DRAWS, seed: int = 0) -> Estimate:
    """The error rate of the best possible classifier; for a regression, the mean noise variance.

    It is exact for two Gaussians that share a covariance or have one input, and otherwise averages over `draws` points.

    >>> import jaxsl as sl
    >>> round(bayes_error(sl.problems.gaussian_classes([-1, 1], 1.0)).value, 6)
    0.158655
    """
    if _checked(problem).classes is None:
        return expectations(problem, lambda test: [test.noise], draws, seed)[0]
    return bayes_risk(problem, draws=draws, seed=seed)


def bayes_risk(
    problem: Source, costs: Any = None, reject_cost: float | None = None, *, draws: int = DRAWS, seed: int = 0
) -> Estimate:
    """The mean cost of `decide` on the true posteriors, by the same methods as `bayes_error`."""
    if (classes := _checked(problem).classes) is None:
        raise ValueError("Costs need a problem with classes, but this one's y is continuous. Use bayes_error.")
    table = action_costs(len(classes), costs, reject_cost)
    if len(classes) == 2 and (gaussian_classes := offers_of(problem).gaussian_classes):
        with full_precision():
            found = jax.device_get(gaussian_classes())
        if found is not None and (line := _on_a_line(*found[:2])) is not None:
            return Estimate(_risk_on_a_line(*line, found[2][:, None] * table), 0.0, "closed form")
    return expectations(problem, lambda test: [conditional_risk(test.target, costs, reject_cost).min(-1)], draws, seed)[
        0
    ]


def _checked(problem: Any) -> Source:
    refuse_tracers(problem)
    if not isinstance(problem, Source):
        raise ValueError(f"problem must be a Source, such as problems.fish(), got {type(problem).__name__}.")
    return problem


def _on_a_line(means: np.ndarray, covariances: np.ndarray) -> tuple[float, float] | None:
    """If one coordinate holds all the information: the second class's mean and sd where the first is N(0, 1)."""
    if means.shape[1] > 1 and not np.array_equal(*covariances):
        return None
    step = scipy.linalg.solve_triangular(np.linalg.cholesky(covariances[0]), means[1] - means[0], lower=True)
    return math.hypot(*step), math.sqrt(covariances[1, 0, 0] / covariances[0, 0, 0])


def _risk_on_a_line(mean: float, sd: float, costs: np.ndarray) -> float:
    """`costs` are weighted by the priors. Between the points where two actions tie, one action is best throughout."""
    cuts = [-np.inf, np.inf]
    for first, second in itertools.combinations(costs.T, 2):
        gain, loss = first[0] - second[0], second[1] - first[1]
        if np.sign(gain) * np.sign(loss) > 0:  # where gain * N(x; 0, 1) = loss * N(x; mean, sd^2)
            cuts += _roots(1 - sd**2, -mean, mean**2 + 2 * sd**2 * math.log(sd * gain / loss))
    z = (np.sort(cuts)[:, None] - [0, mean]) / [1, sd]
    masses = np.where(z[:-1] > 0, -np.diff(scipy.special.ndtr(-z), axis=0), np.diff(scipy.special.ndtr(z), axis=0))
    return float((masses @ costs).min(axis=1).sum())


def _roots(a: float, b: float, c: float) -> list[float]:
    """Of `a x^2 + 2 b x + c`, for `b <= 0`, without cancellation when `a` is small."""
    if b * b <= a * c:
        return []
    q = math.sqrt(b * b - a * c) - b
    return [c / q, q / a] if a else [c / q]


def expectations(problem: Source, terms: Callable[[TestSet], list[Any]], draws: int, seed: int) -> list[Estimate]:
    """The means of `terms`, each with one value per point, over at least `draws` of the problem's test points."""
    draws, seed = check_whole("draws", draws, low=2), check_seed(seed)
    with full_precision():
        root = jax.random.key(seed, impl="threefry2x32")
        flags = eqx.filter_eval_shape(lambda: _checked(problem).test_set(root))
        if flags.observed:
            raise ValueError("On real data the truth is unknown. Use a simulated problem, or a fit's as_source().")
        if flags.noise is None and problem.classes is None:
            raise ValueError(f"{type(problem).__name__}.test_set must give the noise variance.")
        check_room("The test set", len(flags.x), math.prod(flags.x.shape[1:]), "Lower n_test.")
        check_room("The table of losses", draws if flags.random else 0, 1, "Lower draws.")
        needed = math.ceil(draws / flags.x.shape[0]) if flags.random else 1
        sets = min(needed, max(1, _BATCH_ENTRIES // flags.x.size))
        values, weights = [], []
        for batch in range(math.ceil(needed / sets)):
            *parts, weight = jax.device_get(call_compiled(_test_sets, problem, jax.random.fold_in(root, batch), sets))
            if not all(np.isfinite(part).all() for part in jax.tree.leaves(parts)):
                raise ValueError("The problem's truth or noise is not finite at some point. Check its functions.")
            values.append(np.array(terms(TestSet(*parts)), dtype=float))
            weights.append(np.ones(len(parts[0])) if weight is None else weight)
    weights = np.concatenate(weights)
    values, shares = np.concatenate(values, axis=1)[:, weights > 0], weights[weights > 0] / weights.sum()
    means = values @ shares
    with np.errstate(invalid="ignore"):  # an infinite mean has no standard error
        errors = np.linalg.norm((values - means[:, None]) * shares, axis=1) if flags.random else np.zeros(len(means))
    method = "Monte Carlo" if flags.random else "test points"
    return [Estimate(float(mean), float(error), method) for mean, error in zip(means, errors, strict=True)]


def _test_sets(problem: Source, key: PRNGKeyArray, sets: int) -> tuple[Any, ...]:
    """The arrays of several test sets, end to end."""

    def arrays(key: PRNGKeyArray) -> tuple[Any, ...]:
        test = problem.test_set(key)
        noise = None if test.noise is None else test.noise + np.zeros(len(test.x))
        return test.x.reshape(len(test.x), -1), test.target, noise, test.weights

    return jax.tree.map(lambda part: part.reshape(-1, *part.shape[2:]), jax.vmap(arrays)(jax.random.split(key, sets)))
