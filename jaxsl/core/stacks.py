"""Several models, or any pytrees, within one compiled program."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxsl.core.trees import join, signature, split

_MOST_TOGETHER = 256


class Stack(eqx.Module):
    """Pytrees whose traceable leaves have the same shapes."""

    common: list[Any]
    varying: list[Any]
    """The leaves that differ, stacked. Each leaf is in one of the two lists, and is `None` in the other."""
    kinds: Any
    skeletons: tuple[Hashable, ...] = eqx.field(static=True)

    def __init__(self, trees: Sequence[Any]) -> None:
        arrays, skeletons = zip(*map(split, trees), strict=True)
        leaves = list(zip(*arrays, strict=True))
        same = [all(leaf is values[0] or np.array_equal(leaf, values[0]) for leaf in values) for values in leaves]
        self.common = [values[0] if keep else None for values, keep in zip(leaves, same, strict=True)]
        self.varying = [None if keep else np.stack(values) for values, keep in zip(leaves, same, strict=True)]
        self.skeletons = tuple(dict.fromkeys(skeletons))
        self.kinds = np.array([self.skeletons.index(skeleton) for skeleton in skeletons], dtype=np.int32)

    def map(self, function: Callable[[Any], Any]) -> Any:
        """`function` of each tree, stacked."""

        def branch(skeleton: Hashable) -> Callable[[list[Any]], Any]:
            def call(varying: list[Any]) -> Any:
                return function(
                    join((b if a is None else a for a, b in zip(self.common, varying, strict=True)), skeleton)
                )

            return call

        branches = [branch(skeleton) for skeleton in self.skeletons]
        if len(branches) == 1:
            return jax.vmap(branches[0], axis_size=len(self.kinds))(self.varying)
        return jax.lax.map(lambda one: jax.lax.switch(one[0], branches, one[1]), (self.kinds, self.varying))


def grouped(
    keys: Iterable[Hashable], indices: Iterable[int] | None = None, most: int = _MOST_TOGETHER
) -> list[list[int]]:
    """The indices, by default `0, 1, ...`, that have equal keys, in groups of at most `most`."""
    groups: dict[Hashable, list[int]] = {}
    for index, key in zip(itertools.count() if indices is None else indices, keys, strict=False):
        groups.setdefault(key, []).append(index)
    return [group[i : i + most] for group in groups.values() for i in range(0, len(group), most)]


def alike(trees: Sequence[Any], indices: Sequence[int] | None = None) -> list[list[int]]:
    """The indices of the trees that differ only in traced values, so that one `vmap` covers each group."""
    indices = range(len(trees)) if indices is None else indices
    return grouped((signature(trees[i]) for i in indices), indices)
