"""Calls a function of models and sources under `jit`, compiling again only when what it computes has changed."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax

from jaxsl.runtime.code_space import make_room
from jaxsl.runtime.effort import Effort, computed_arrays
from jaxsl.runtime.pytrees import join, runs_on_host, split
from jaxsl.runtime.rewriting import rewritten_for
from jaxsl.runtime.traces import trace
from jaxsl.runtime.users_code import users_code

_EXPECTED_CALLS = 5  # a fit or a prediction is often repeated
_traced: list[Hashable] = []  # since there was last known to be room for more code


def call_compiled(function: Any, *args: Any) -> Any:
    """`function(*args)` under `jit`, optimised as far as its size deserves. A new float compiles nothing."""
    _after_compiling()
    arrays, skeleton, users_key = _as_it_is_now(function, args)
    effort = _effort(tuple(map(jax.typeof, arrays)), skeleton, users_key)
    # Waiting raises an error if memory ran out. Reading such a result at once would abort the process.
    return jax.block_until_ready(_CALLS[effort](arrays, skeleton, users_key))


@functools.lru_cache(maxsize=1024)
def _effort(types: tuple[Any, ...], skeleton: Hashable, users_key: Hashable) -> Effort:
    """JAX keeps this trace, and uses it again for the call."""
    traced = _CALLS[Effort.FULL].trace(list(types), skeleton, users_key)
    works = [array.work for array in computed_arrays(traced.jaxpr.jaxpr)]
    return Effort.for_work(_EXPECTED_CALLS * sum(works), len(works))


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
    return _CALLS[Effort.FULL].eval_shape(arrays, skeleton, None)


def _rebuild_and_call(arrays: list[Any], skeleton: Hashable, _users_code: Hashable) -> Any:
    _traced.append(skeleton)
    return rewritten_for(jax.default_backend(), lambda arrays: _rebuilt_call(arrays, skeleton))(arrays)


_CALLS = [jax.jit(_rebuild_and_call, static_argnums=(1, 2), compiler_options=effort.options()) for effort in Effort]


def call_for(model: Any) -> Callable[..., Any]:
    """`call_compiled`; or a plain call, for work with a model that needs concrete arrays."""
    return (lambda function, *arguments: function(*arguments)) if runs_on_host(model) else call_compiled
