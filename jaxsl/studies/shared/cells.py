"""Several cells of a grid within one compiled program."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxsl.core.trees import join, signature, split

_MOST_TOGETHER = 256


class Cells(eqx.Module):
    """Models, or any pytrees, whose traceable leaves have the same shapes."""

    common: list[Any]
    varying: list[Any]
    """The leaves that differ, stacked. Each leaf is in one of the two lists, and is `None` in the other."""
    kinds: Any
    skeletons: tuple[Hashable, ...] = eqx.field(static=True)

    def __init__(self, cells: Sequence[Any]) -> None:
        arrays, skeletons = zip(*map(split, cells), strict=True)
        leaves = list(zip(*arrays, strict=True))
        same = [all(leaf is values[0] or np.array_equal(leaf, values[0]) for leaf in values) for values in leaves]
        self.common = [values[0] if keep else None for values, keep in zip(leaves, same, strict=True)]
        self.varying = [None if keep else np.stack(values) for values, keep in zip(leaves, same, strict=True)]
        self.skeletons = tuple(dict.fromkeys(skeletons))
        self.kinds = np.array([self.skeletons.index(skeleton) for skeleton in skeletons], dtype=np.int32)

    def map(self, function: Callable[[Any], Any]) -> Any:
        """`function` of each cell, stacked."""

        def branch(skeleton: Hashable) -> Callable[[list[Any]], Any]:
            def call(varying: list[Any]) -> Any:
                return function(
                    join((b if a is None else a for a, b in zip(self.common, varying, strict=True)), skeleton)
                )

            return call

        branches = [branch(skeleton) for skeleton in self.skeletons]
        if len(branches) == 1:
            return jax.vmap(branches[0], axis_size=len(self.kinds))(self.varying)
        return jax.lax.map(lambda cell: jax.lax.switch(cell[0], branches, cell[1]), (self.kinds, self.varying))


def alike(cells: Sequence[Any], positions: Sequence[int] | None = None) -> list[list[int]]:
    """The positions of cells that differ only in traced values, in blocks of bounded size."""
    groups: dict[Hashable, list[int]] = {}
    for position in range(len(cells)) if positions is None else positions:
        groups.setdefault(signature(cells[position]), []).append(position)
    return [group[i : i + _MOST_TOGETHER] for group in groups.values() for i in range(0, len(group), _MOST_TOGETHER)]
