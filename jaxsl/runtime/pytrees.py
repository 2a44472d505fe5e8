"""Models and sources as pytrees: editing them, telling which share a compiled program, and stacking those that do."""

import copy
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax.core import Tracer

Tree = TypeVar("Tree")


def replace(module: Tree, **changes: Any) -> Tree:
    """A copy with other field values, converted and checked as the constructor would.

    Unlike `dataclasses.replace`, this works on a module that has an `__init__` of its own.
    """
    result = copy.copy(module)
    fields = {field.name: field for field in dataclasses.fields(module)}  # pyright: ignore[reportArgumentType]
    for name, value in changes.items():
        convert = fields[name].metadata.get("converter")
        object.__setattr__(result, name, value if convert is None else convert(value))
    for cls in type(module).__mro__:
        if check := vars(cls).get("__check_init__"):
            check(result)
    return result


def is_traceable(leaf: Any) -> bool:
    """Arrays and floats are arguments of a compiled program. Integers, flags and functions are part of it."""
    return isinstance(leaf, float) or eqx.is_array(leaf)


class _Static:
    """A leaf that is part of a program. An object that has no hash, such as a dataclass, is known by its address."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._key = type(value), value if isinstance(value, Hashable) else id(value)  # 1 equals True, but for its type

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def split(tree: Any) -> tuple[list[Any], Hashable]:
    """The traceable leaves, and a hashable skeleton from which `join` rebuilds the tree."""
    leaves, structure = jax.tree.flatten(tree)
    static = tuple(None if is_traceable(leaf) else _Static(leaf) for leaf in leaves)
    arrays = [np.asarray(leaf) if isinstance(leaf, float) else leaf for leaf in leaves if is_traceable(leaf)]
    return arrays, (structure, static)


def join(arrays: Any, skeleton: Any) -> Any:
    structure, static = skeleton
    supply = iter(arrays)
    return jax.tree.unflatten(structure, [next(supply) if entry is None else entry.value for entry in static])


def signature(tree: Any) -> Hashable:
    """Equal for two trees exactly when one compiled program serves both."""
    arrays, skeleton = split(tree)
    return skeleton, tuple((array.shape, array.dtype) for array in arrays)


def cast(tree: Tree, dtype: Any) -> Tree:
    """The tree with its floating-point arrays in `dtype`."""
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if eqx.is_inexact_array(leaf) else leaf, tree)


def own_method(thing: Any, name: str) -> Any:
    """The bound method of this name, or `None`. A user's field of the same name does not hide it."""
    for cls in type(thing).__mro__:
        if inspect.isfunction(found := vars(cls).get(name)) and name not in inspect.get_annotations(cls):
            return functools.partial(found, thing)
    return None


class OnHost(eqx.Module):
    """Marks a model or a fitter that needs concrete arrays. A job that holds one is not compiled."""


def runs_on_host(tree: Any) -> bool:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, OnHost))
    return any(isinstance(node, OnHost) for node in nodes)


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


def is_traced(value: Any) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(value))
