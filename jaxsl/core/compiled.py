"""Calls a function of models and sources under `jit`, compiling again only when what it computes has changed."""

from collections.abc import Callable, Hashable
from typing import Any

import jax

from jaxsl.compat.compiler import compiler_options
from jaxsl.compat.lapack import without_deadlock
from jaxsl.core.code_space import make_room
from jaxsl.core.traces import trace
from jaxsl.core.trees import join, split
from jaxsl.core.users_code import users_code

_traced: list[Hashable] = []  # since there was last known to be room for more code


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


def _rebuild_and_call(arrays: list[Any], skeleton: Hashable, _users_code: Hashable) -> Any:
    _traced.append(skeleton)
    return without_deadlock(lambda arrays: _rebuilt_call(arrays, skeleton), jax.default_backend())(arrays)


_call = jax.jit(_rebuild_and_call, static_argnums=(1, 2), compiler_options=compiler_options())
_call_unoptimised = jax.jit(
    _rebuild_and_call,
    static_argnums=(1, 2),
    compiler_options=compiler_options() | {"xla_backend_optimization_level": 0},
)
