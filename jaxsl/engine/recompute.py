"""Checks a record against the present code, by computing again replicates whose values it holds."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxsl.engine.record import Record, Share
from jaxsl.engine.tallies import GROUPS, Largest

_TOLERANCE = {"float64": 1e-6, "float32": 1e-2}  # another machine rounds otherwise, and an iterative fit magnifies that
_ENOUGH = 32


def stored_replicates_agree(saved: Record, compute: Callable[[list[Share]], Record]) -> bool:
    """`compute` gives the record of some replicates. True also if `saved` holds no replicate's values."""
    if not saved.replicates:
        return True
    first, tolerance = saved.shares[0].first, _TOLERANCE[saved.settings.get("dtype", "float64")]
    if jax.tree.leaves(saved.kept):
        pairs = zip(jax.tree.leaves(saved.kept), jax.tree.leaves(compute([_only(first)]).kept), strict=True)
        return all(_close(old[0], new[0], tolerance) for old, new in pairs)

    # Each cell keeps the worst replicate of each group. Among the replicates so kept, it is the worst again.
    # A corrected fault may spare some replicates, so groups are taken until there are enough to show it.
    stored, groups, numbers = _worst(saved), [], set()
    while len(numbers) < _ENOUGH and len(groups) < GROUPS:
        groups.append(group := len(groups))
        numbers |= {int(number) for worst in stored for number in worst.replicate[group][worst.found[group]]}
    if not numbers:
        return True
    again = _worst(compute([_only(number) for number in sorted(numbers)]))
    return all(
        _close(old.score[group, cell], new.score[group, cell], tolerance)
        and (
            old.replicate[group, cell] != new.replicate[group, cell]  # a tie, which rounding settles
            or _close(old.values[group, cell], new.values[group, cell], tolerance)
        )
        for old, new in zip(stored, again, strict=True)
        for group in groups
        for cell in np.flatnonzero(old.found[group])
    )


def _only(number: int) -> Share:
    return Share(0, 1, number, number + 1)


def _worst(record: Record) -> list[Largest]:
    nodes = jax.tree.leaves(record.tallies, is_leaf=lambda node: isinstance(node, Largest))
    return [node for node in nodes if isinstance(node, Largest)]


def _close(old: Any, new: Any, tolerance: float) -> bool:
    old, new = np.asarray(old, float), np.asarray(new, float)
    scale = np.abs(old[np.isfinite(old)]).max(initial=0)
    return np.allclose(old, new, rtol=0, atol=tolerance * scale + 1e-20, equal_nan=True)
