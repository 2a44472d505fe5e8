"""Exact inference in a discrete belief network, and sampling from it. All NumPy."""

import graphlib
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxsl.data.checks import check_real, check_seed, check_whole
from jaxsl.runtime.memory import check_room

MAX_ENTRIES = 2**24
"""The most entries in one table (128 MiB)."""


class _Factor(NamedTuple):
    """Logarithms, so that no amount of evidence underflows."""

    variables: tuple[Hashable, ...]
    values: np.ndarray


def parents_first(parents: Mapping[Hashable, Sequence[Hashable]]) -> list[Hashable]:
    try:
        return list(graphlib.TopologicalSorter(parents).static_order())
    except graphlib.CycleError as error:
        cycle = " -> ".join(map(repr, error.args[1]))
        raise ValueError(f"parents must have no cycle, but it has {cycle}. Remove one of these links.") from None


def check_size(what: str, sizes: Sequence[int], remedy: str) -> None:
    if (entries := math.prod(sizes)) > MAX_ENTRIES:
        raise ValueError(f"{what} needs a table of {entries:,} entries, and the limit is {MAX_ENTRIES:,}. {remedy}")


class Network(NamedTuple):
    """A variable's table has one axis for each of its parents, and then one for itself."""

    parents: dict[Hashable, tuple[Hashable, ...]]
    states: dict[Hashable, tuple[Any, ...]]
    tables: dict[Hashable, np.ndarray]

    def query(self, variables: Any, evidence: Any = None, likelihoods: Any = None) -> np.ndarray:
        wanted = tuple(variables) if isinstance(variables, list | tuple) else (variables,)
        if len(set(wanted)) < len(wanted):
            raise ValueError(f"A query must name each variable once, got {list(wanted)}.")
        joint = self._log_joint(wanted, evidence or {}, likelihoods or {})
        if (peak := joint.max()) == -np.inf:
            raise ValueError("This evidence has probability 0, so no posterior exists. Check it against the tables.")
        joint = np.exp(joint - peak)
        return joint / joint.sum()

    def log_probability(self, evidence: Any = None, likelihoods: Any = None) -> float:
        return float(self._log_joint((), evidence or {}, likelihoods or {}))

    def sample(self, n: int, seed: int) -> Any:
        import pandas as pd

        n, rng, drawn = check_whole("n", n, low=1), np.random.default_rng(check_seed(seed)), {}
        check_room("The sample", n, len(self.parents), "Lower n.")
        for variable in parents_first(self.parents):
            ends = np.cumsum(self.tables[variable], axis=-1)[tuple(drawn[p] for p in self.parents[variable])]
            drawn[variable] = (rng.random((n, 1)) * ends[..., -1:] >= ends[..., :-1]).sum(axis=1)
        return pd.DataFrame({name: pd.Index(self.states[name])[drawn[name]] for name in self.parents})

    def _log_joint(self, wanted: tuple[Hashable, ...], evidence: Any, likelihoods: Any) -> np.ndarray:
        """`log P(wanted, evidence)`, by variable elimination."""
        if not isinstance(evidence, Mapping) or not isinstance(likelihoods, Mapping):
            raise ValueError("evidence and likelihoods must be dicts by variable, such as {'smoke': 'yes'}.")
        relevant = self._with_ancestors([*wanted, *evidence, *likelihoods])  # any other variable sums to 1
        observed = {name: self._position(name, state) for name, state in evidence.items()}
        weighted = [(name, self._likelihood(name, values)) for name, values in likelihoods.items()]
        weighted += [
            (name, np.arange(len(self.states[name])) == observed.pop(name)) for name in wanted if name in observed
        ]
        tables = [((*self.parents[name], name), self.tables[name]) for name in relevant]
        tables += [((name,), values) for name, values in weighted]

        scopes = [tuple(name for name in scope if name not in observed) for scope, _ in tables]
        order = _elimination_order(scopes, wanted, {name: len(self.states[name]) for name in relevant})
        with np.errstate(divide="ignore"):
            factors = [
                _Factor(free, np.log(table[tuple(observed.get(name, slice(None)) for name in scope)], dtype=float))
                for free, (scope, table) in zip(scopes, tables, strict=True)
            ]
        for name in order:
            touching = [factor for factor in factors if name in factor.variables]
            rest = tuple(dict.fromkeys(other for factor in touching for other in factor.variables if other != name))
            summed = _Factor(rest, np.logaddexp.reduce(_product(touching, (name, *rest)), axis=0))
            factors = [*(factor for factor in factors if name not in factor.variables), summed]
        return _product(factors, wanted)

    def _with_ancestors(self, names: list[Hashable]) -> list[Hashable]:
        found = {}
        while names:
            if (name := names.pop()) not in self.parents:
                raise ValueError(f"The network has no variable {name!r}. It has {list(self.parents)[:40]}.")
            if name not in found:
                found[name] = None
                names += self.parents[name]
        return list(found)

    def _position(self, name: Hashable, state: Any) -> int:
        if np.ndim(state) or state not in self.states[name]:
            raise ValueError(
                f"{name!r} has no state {state!r}. It has {list(self.states[name])}. "
                "Uncertain evidence goes in likelihoods."
            )
        return self.states[name].index(state)

    def _likelihood(self, name: Hashable, values: Any) -> np.ndarray:
        states = self.states[name]
        if isinstance(values, Mapping) and set(values) == set(states):
            values = [values[state] for state in states]
        if isinstance(values, Mapping) or np.shape(values) != (len(states),):
            raise ValueError(f"likelihoods[{name!r}] must hold one number for each of {list(states)}, got {values!r}.")
        check_real(f"likelihoods[{name!r}]", values, low=0, ndim=1)
        return np.asarray(values, dtype=float)


def _elimination_order(
    scopes: list[tuple[Hashable, ...]], wanted: tuple[Hashable, ...], sizes: dict[Hashable, int]
) -> list[Hashable]:
    """Greedily, the variable that makes the smallest table. It sees no table, so a refusal allocates nothing."""
    remedy = "Ask for fewer variables, give more hard evidence, or use a sparser graph."
    check_size("This query", [sizes[name] for name in wanted], remedy)
    linked: dict[Hashable, set[Hashable]] = {}
    for scope in scopes:
        for name in scope:
            linked.setdefault(name, set()).update(scope)
    costs = {name: math.prod(sizes[other] for other in linked[name]) for name in linked if name not in wanted}
    order = []
    while costs:
        order.append(name := min(costs, key=costs.__getitem__))
        check_size("This query", [costs.pop(name)], remedy)
        for neighbour in (rest := linked.pop(name) - {name}):
            linked[neighbour] = (linked[neighbour] | rest) - {name}
            if neighbour in costs:
                costs[neighbour] = math.prod(sizes[other] for other in linked[neighbour])
    return order


def _product(factors: list[_Factor], variables: tuple[Hashable, ...]) -> np.ndarray:
    total = np.zeros([1] * len(variables))
    for scope, values in factors:
        axes = [variables.index(name) for name in scope]
        total = total + np.moveaxis(
            np.expand_dims(values, tuple(range(len(scope), len(variables)))), range(len(scope)), axes
        )
    return total
