"""Edits of models and sources, which are immutable pytrees."""

import copy
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np

from jaxsl.core.code_space import make_room
from jaxsl.core.lapack import without_deadlock
from jaxsl.core.traces import trace
from jaxsl.core.users_code import users_code

Tree = TypeVar("Tree")

_traced: list[Hashable] = []  # since there was last known to be room for more code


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


def call_compiled(function: Any, *args: Any) -> Any:
    """`function(*args)` under `jit`. Unlike `equinox.filter_jit`, a new float compiles nothing."""
    _after_compiling()
    # Waiting raises an error if memory ran out. Reading such a result at once would abort the process.
    return jax.block_until_ready(_call(*_as_it_is_now(function, args)))


def call_small(function: Any, *args: Any) -> Any:
    """`call_compiled` for work so small that optimising its code would take longer than running it."""
    _after_compiling()
    return jax.block_until_ready(_call_unoptimised(*_as_it_is_now(function, args)))


def compile_small(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `call_small`, for a function of arrays that is known not to change."""
    return lambda *arrays: _call_unoptimised(*split((function, arrays)), None)


def _as_it_is_now(function: Any, args: tuple[Any, ...]) -> tuple[list[Any], Hashable, Hashable]:
    """The arrays, the skeleton, and a key that changes when a user's function in it computes something else."""
    arrays, skeleton = split((function, args))
    if not (names := users_code(args) or users_code(function)):
        return arrays, skeleton, None
    return arrays, skeleton, trace(lambda arrays: _rebuilt_call(arrays, skeleton), arrays, names).key


def _rebuilt_call(arrays: list[Any], skeleton: Hashable) -> Any:
    function, args = join(arrays, skeleton)
    return function(*args)


def _after_compiling() -> None:
    if _traced:
        _traced.clear()
        make_room()


def shape_of(function: Any, *args: Any) -> Any:
    """The shapes that `call_compiled` would return. Nothing is compiled."""
    arrays, skeleton = split((function, args))
    if users_code((function, args)):
        return jax.eval_shape(lambda arrays: _rebuilt_call(arrays, skeleton), arrays)
    return _call.eval_shape(arrays, skeleton, None)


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


def _rebuild_and_call(arrays: list[Any], skeleton: Hashable, _users_code: Hashable) -> Any:
    _traced.append(skeleton)
    return without_deadlock(lambda arrays: _rebuilt_call(arrays, skeleton), jax.default_backend())(arrays)


_call = jax.jit(_rebuild_and_call, static_argnums=(1, 2), compiler_options=compiler_options())
_call_unoptimised = jax.jit(
    _rebuild_and_call,
    static_argnums=(1, 2),
    compiler_options=compiler_options() | {"xla_backend_optimization_level": 0},
)
