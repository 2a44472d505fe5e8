"""Rewrites a traced program for a CPU, where JAX's own form of an operation hangs or is slow.

Rewriting the trace reaches users' models and sources as well as jaxsl's.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.extend.core
from jax.extend import core

from jaxsl.runtime.cpu_random import unrolled_threefry, vectorised_erf_inv
from jaxsl.runtime.workarounds import one_matrix_at_a_time

_RULES = one_matrix_at_a_time, unrolled_threefry, vectorised_erf_inv
"""From an equation to a function of its operands that is to replace it, or to `None`."""


def rewritten_for(platform: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, for use under `jit` with arrays as arguments."""
    if platform != "cpu":
        return function

    def rewritten(*args: Any) -> Any:
        closed, shapes = jax.make_jaxpr(jax.jit(function), return_shape=True)(*args)  # one equation to replay
        outputs = core.jaxpr_as_fun(_rewrite(closed))(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return rewritten


def _rewrite(node: Any) -> Any:
    """Works on a jaxpr or on any parameter of an equation, and returns the same object if nothing changed."""
    if isinstance(node, core.Jaxpr):
        equations = [_rewrite_equation(equation) for equation in node.eqns]
        return node if _same(equations, node.eqns) else node.replace(eqns=equations)
    if isinstance(node, core.ClosedJaxpr):
        return node if (inner := _rewrite(node.jaxpr)) is node.jaxpr else node.replace(jaxpr=inner)
    if isinstance(node, tuple) and not _same(parts := [_rewrite(part) for part in node], node):
        return type(node)(*parts) if hasattr(node, "_fields") else tuple(parts)
    return node


def _rewrite_equation(equation: Any) -> Any:
    for rule in _RULES:
        if replacement := rule(equation):
            shapes = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in equation.invars]
            (call,) = jax.make_jaxpr(jax.jit(replacement))(*shapes).eqns
            return call.replace(invars=equation.invars, outvars=equation.outvars)
    params = {key: _rewrite(value) for key, value in equation.params.items()}
    return equation if _same(params.values(), equation.params.values()) else equation.replace(params=params)


def _same(new: Any, old: Any) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))
