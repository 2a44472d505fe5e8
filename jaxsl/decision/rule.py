"""Bayes' rule and the decision of least risk. Classes are on the last axis."""

from typing import Any

import numpy as np

from jaxsl.base.probabilities import check_probabilities
from jaxsl.data.checks import check_real
from jaxsl.runtime.precision import refuse_tracers


def read_proba(proba: Any, name: str = "proba") -> np.ndarray:
    """An array of floats, checked to be probabilities that sum to 1 over the last axis."""
    refuse_tracers(proba)
    check_probabilities(name, proba)
    return np.asarray(proba, dtype=float)


def action_costs(n_classes: int, costs: Any, reject_cost: float | None) -> np.ndarray:
    """The cost of each action, by true class. Rejecting is a last column."""
    table = 1 - np.eye(n_classes) if costs is None else np.asarray(costs, dtype=float)
    if table.shape != (n_classes, n_classes):
        raise ValueError(
            f"costs must have shape ({n_classes}, {n_classes}), where costs[i, j] is the cost of deciding j when the "
            f"truth is i; got {table.shape}."
        )
    check_real("costs", table, ndim=2)
    if reject_cost is None:
        return table
    check_real("reject_cost", reject_cost)
    return np.column_stack([table, np.full(n_classes, reject_cost)])


def posterior(likelihood: Any, prior: Any) -> np.ndarray:
    """Apply Bayes' rule: `P(k | x) = p(x | k) P(k) / p(x)`, where the evidence `p(x)` makes them sum to 1.

    Args:
        likelihood: The densities `p(x | k)`, as `(n, K)`, or `(K,)` for one case.
        prior: The probabilities `P(k)` of the `K` classes.

    >>> posterior([0.2, 0.6], [2 / 3, 1 / 3]).round(9)
    array([0.4, 0.6])
    """
    refuse_tracers(likelihood)
    likelihood, prior = np.asarray(likelihood, dtype=float), read_proba(prior, "prior")
    if likelihood.shape[-1:] != prior.shape[-1:]:
        raise ValueError(f"likelihood must have a last axis of {prior.shape[-1]} classes, got {likelihood.shape}.")
    check_real("likelihood", likelihood, low=0, ndim=likelihood.ndim)

    # Densities can be small enough to underflow in a product, so each row is scaled by its largest. A class that
    # cannot occur must not set that scale.
    likelihood = np.where(prior > 0, likelihood, 0)
    largest = likelihood.max(axis=-1, keepdims=True)
    if not largest.all():
        raise ValueError(
            f"The evidence is 0 in row {np.argmin(largest)}: no class that can occur has a positive likelihood. If the "
            "densities underflowed, subtract each row's largest log-density before exponentiating."
        )
    joint = likelihood / largest * prior
    return joint / joint.sum(axis=-1, keepdims=True)


def conditional_risk(proba: Any, costs: Any = None, reject_cost: float | None = None) -> np.ndarray:
    """The expected cost of deciding each class `j`, which is the sum over `i` of `proba[i] * costs[i, j]`.

    With a `reject_cost`, a last column is for rejecting. The arguments are those of `decide`.

    >>> conditional_risk([0.75, 0.25], costs=[[0, 1], [10, 0]], reject_cost=0.5).tolist()
    [2.5, 0.75, 0.5]
    """
    proba = read_proba(proba)
    return proba @ action_costs(proba.shape[-1], costs, reject_cost)


def decide(proba: Any, costs: Any = None, reject_cost: float | None = None) -> np.ndarray:
    """Make the Bayes decision: the number of the class of least `conditional_risk`, or `K` for a rejection.

    A tie, to within rounding, goes to the first.

    Args:
        proba: `(n, K)` posterior probabilities, or `(K,)` for one case.
        costs: `costs[i, j]` is the cost of deciding `j` when the truth is `i`. By default, each error costs 1.
        reject_cost: The cost of declining to decide.

    >>> decide([[0.9, 0.1], [0.55, 0.45], [0.2, 0.8]], reject_cost=0.25).tolist()
    [0, 2, 1]
    """
    proba = read_proba(proba)
    table = action_costs(proba.shape[-1], costs, reject_cost)
    risks = proba @ table

    # Risks that are equal on paper may differ in their last bits, so take the first that could be the least.
    rounding = proba @ np.abs(table) * (2 * np.finfo(float).eps)
    return np.argmax(risks - rounding <= (risks + rounding).min(axis=-1, keepdims=True), axis=-1)


def error_probability(proba: Any) -> np.ndarray:
    """The chance of an error when the most probable class is decided: `P(error | x) = 1 - max(proba)`.

    >>> error_probability([[0.75, 0.25], [0.5, 0.5]]).tolist()
    [0.25, 0.5]
    """
    return np.sort(read_proba(proba), axis=-1)[..., :-1].sum(axis=-1)  # 1 - max would lose the small values
