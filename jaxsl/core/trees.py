"""Edits of models and sources, which are immutable pytrees."""

import copy
import dataclasses
import weakref
from collections.abc import Hashable, Iterator
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np

from jaxsl.core.code_space import make_room
from jaxsl.core.identity import behaviour, is_library
from jaxsl.core.lapack import without_deadlock

Tree = TypeVar("Tree")

_behaviours: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_traced: list[Hashable] = []  # since there was last known to be room for more code
_edits: list[str] = []  # its length is part of every skeleton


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


def split(tree: Any) -> tuple[list[Any], Hashable]:
    """The traceable leaves, and a hashable skeleton from which `join` rebuilds the tree."""
    leaves, structure = jax.tree.flatten(tree)
    # The type keeps 1 apart from True, which are equal and hash alike.
    static = tuple(None if is_traceable(leaf) else (type(leaf), leaf) for leaf in leaves)
    arrays = [np.asarray(leaf) if isinstance(leaf, float) else leaf for leaf in leaves if is_traceable(leaf)]
    return arrays, (structure, static, len(_edits))


def join(arrays: Any, skeleton: Any) -> Any:
    structure, static, _ = skeleton
    supply = iter(arrays)
    return jax.tree.unflatten(structure, [next(supply) if entry is None else entry[1] for entry in static])


def signature(tree: Any) -> Hashable:
    """Equal for two trees exactly when one compiled program serves both."""
    arrays, skeleton = split(tree)
    return skeleton, tuple((array.shape, array.dtype) for array in arrays)


def notice_edits(tree: Any) -> None:
    """Compile anew if a user's function or class in `tree` now reads other values than it did.

    JAX knows a function by its address, so it would keep the old value of a global or a closed-over variable.
    """
    for code in _code_in(tree):
        if type(code).__weakrefoffset__ and _behaviours.setdefault(code, digest := behaviour(code)) != digest:
            _behaviours[code] = digest
            _edits.append(digest)


def _code_in(tree: Any) -> Iterator[Any]:
    if isinstance(tree, eqx.Module):
        yield from [] if is_library(type(tree)) else [type(tree)]
        yield from _code_in(list(vars(tree).values()))
    elif isinstance(tree, dict | list | tuple):
        for part in tree.values() if isinstance(tree, dict) else tree:
            yield from _code_in(part)
    elif callable(tree) and isinstance(tree, Hashable):
        yield tree


def cast(tree: Tree, dtype: Any) -> Tree:
    """The tree with its floating-point arrays in `dtype`."""
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if eqx.is_inexact_array(leaf) else leaf, tree)


def call_compiled(function: Any, *args: Any) -> Any:
    """`function(*args)` under `jit`. Unlike `equinox.filter_jit`, a new float compiles nothing."""
    _after_compiling()
    return _call(*split((function, args)))


def call_small(function: Any, *args: Any) -> Any:
    """`call_compiled` for work so small that optimising its code would take longer than running it."""
    _after_compiling()
    return _call_unoptimised(*split((function, args)))


def _after_compiling() -> None:
    if _traced:
        _traced.clear()
        make_room()


def shape_of(function: Any, *args: Any) -> Any:
    """The shapes that `call_compiled` would return. The trace is cached, and nothing is compiled."""
    return _call.eval_shape(*split((function, args)))


def compiler_options(platform: str | None = None) -> dict[str, Any]:
    """For jax 0.10 on a CPU. Its older code generator compiles in half the time, and the code is as fast.

    It also drops optimisation barriers before it fuses, unless told not to. Later versions keep them.
    A very small loop must then stay a loop: turned into one kernel, it cannot hold a barrier, and fails to compile.
    """
    if jax.__version_info__ >= (0, 11):
        return {}
    passes = "cse_barrier_expander,small-while-loop-hoisting"
    barriers = {"xla_disable_hlo_passes": passes} if platform == "cpu" else {}
    return {"xla_cpu_use_fusion_emitters": False} | barriers


def _rebuild_and_call(arrays: list[Any], skeleton: Hashable) -> Any:
    def call(arrays: list[Any]) -> Any:
        function, args = join(arrays, skeleton)
        return function(*args)

    _traced.append(skeleton)
    return without_deadlock(call, jax.default_backend())(arrays)


_call = jax.jit(_rebuild_and_call, static_argnums=1, compiler_options=compiler_options())
_call_unoptimised = jax.jit(
    _rebuild_and_call, static_argnums=1, compiler_options=compiler_options() | {"xla_backend_optimization_level": 0}
)
