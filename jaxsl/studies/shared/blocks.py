"""Sorts the cells of a grid into blocks that are fitted together, and finds each block's ways of fitting."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxsl.core.trees import split
from jaxsl.models.adopt import train_and_predict
from jaxsl.models.base import Model, Outcome, Setting, Shortcut
from jaxsl.studies.shared.cells import Cells, alike


class Plain(Shortcut):
    """`train` and `apply` under `vmap`. It works for any model, and declines nothing."""

    cells: Cells
    x_test: Float[Any, "points d"]
    loss: Callable[[Array, Array], Array]
    dtype: str

    def __call__(self, keys: PRNGKeyArray, x: Any, y: Any, weights: Array) -> Outcome:
        def one_set(key: PRNGKeyArray, *data: Array) -> tuple[Array, Array, Array]:
            return self.cells.map(lambda cell: train_and_predict(cell, self.dtype, self.loss, key, data, self.x_test))

        return Outcome(*jax.vmap(one_set)(keys, x, y, weights), done=jnp.ones(len(keys), dtype=bool))


class Block(NamedTuple):
    positions: list[int]
    ways: list[Shortcut]


def blocks(models: Sequence[Model], setting: Setting, dtype: str) -> list[Block]:
    """One block for each family that has a shortcut; otherwise one for each set of cells that `vmap` can cover."""

    def block(positions: list[int]) -> Block:
        cells = [models[position] for position in positions]
        plain = Plain(Cells(cells), setting.x_test, setting.loss, dtype)
        return Block(positions, [*cells[0].shortcuts(cells, setting), plain])

    found = []
    for family in alike([model.family() for model in models]):
        whole = block(family)
        parts = sharing(models, family) if len(whole.ways) > 1 else alike(models, family)
        found += [whole] if len(parts) == 1 else map(block, parts)
    return found


def sharing(models: Sequence[Model], positions: list[int]) -> list[list[int]]:
    """The positions of models that hold equal values in what a shortcut takes from one cell for all."""
    groups: dict[tuple[bytes, ...], list[int]] = {}
    for position in positions:
        arrays = split(models[position].shared_by_shortcuts())[0]
        groups.setdefault(tuple(array.tobytes() for array in arrays), []).append(position)
    return list(groups.values())
