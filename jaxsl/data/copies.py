"""Keeps a result from following an array that the user goes on to change in place."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jaxsl.runtime.cores import over_rows

Tree = TypeVar("Tree")

_MOST_COPIED = 2**22


class Copies:
    """Copies the NumPy arrays of pytrees. An array that several of them share is copied once, and stays shared."""

    def __init__(self) -> None:
        # The original is not held, as it may be large. Once it is gone, another array may get its address.
        self._by_address: dict[int, tuple[Callable[[], Any], np.ndarray]] = {}
        self._checksums: list[tuple[np.ndarray, np.ndarray]] = []

    def of(self, tree: Tree, is_data: bool = False) -> Tree:
        """With `is_data`, a large matrix is not copied. Call `check_unchanged` before any later use of it."""
        node: Any = tree
        if isinstance(node, np.ndarray):
            if id(node) not in self._by_address or self._by_address[id(node)][0]() is not node:
                self._by_address[id(node)] = weakref.ref(node), self._take(node, is_data)
            node = self._by_address[id(node)][1]
        elif any(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(node)):
            if type(node) is dict:  # JAX would sort its keys
                node = {key: self.of(part, is_data) for key, part in node.items()}
            else:
                parts, structure = jax.tree.flatten(node, is_leaf=lambda part: part is not tree)
                node = jax.tree.unflatten(structure, [self.of(part, is_data) for part in parts])
        return node

    def _take(self, array: np.ndarray, is_data: bool) -> np.ndarray:
        if is_data and array.size > _MOST_COPIED and array.ndim == 2 and array.dtype == float:
            self._checksums.append((array, _checksum(array)))
            return array
        return array.copy(order="K")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_by_address": {}}

    def check_unchanged(self, event: str, remedy: str) -> None:
        for array, before in self._checksums:
            if not np.allclose(_checksum(array), before, rtol=1e-9, atol=0, equal_nan=True):
                raise ValueError(f"X has been changed in place since {event}. {remedy}.")


def _checksum(x: np.ndarray) -> np.ndarray:
    return over_rows(lambda rows: np.linspace(1, 2, len(rows)) @ rows, x)
