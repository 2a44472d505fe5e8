"""Keeps jax 0.10 from deadlocking on a CPU. jax 0.11 ends the need for it.

There, a batched LAPACK call hands its matrices to a thread pool and waits, in a thread of that same pool. Two such
calls at once, from one program, two devices or two Python threads, can fill the pool and wait for ever. A call on
a single matrix runs in place, so every batched call is rewritten as a loop. That covers users' models too.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

_FACTORISATIONS = {"cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "lu", "qr", "schur", "svd", "tridiagonal"}
ON_MATRICES = _FACTORISATIONS | {"householder_product", "ormqr", "triangular_solve"}


def without_deadlock(function: Callable[..., Any], platform: str) -> Callable[..., Any]:
    """`function`, for use under `jit` with arrays as arguments."""
    if jax.__version_info__ >= (0, 11) or platform != "cpu":
        return function

    def rewritten(*args: Any) -> Any:
        closed, shapes = jax.make_jaxpr(jax.jit(function), return_shape=True)(*args)  # one equation to replay
        outputs = core.jaxpr_as_fun(_rewrite(closed))(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return rewritten


def _rewrite(node: Any) -> Any:
    """Works on a jaxpr or on any parameter of an equation, and returns the same object if nothing changed."""
    if isinstance(node, core.ClosedJaxpr):
        return node if (inner := _rewrite(node.jaxpr)) is node.jaxpr else node.replace(jaxpr=inner)
    if isinstance(node, core.Jaxpr):
        equations = [_rewrite_equation(equation) for equation in node.eqns]
        return node if _same(equations, node.eqns) else node.replace(eqns=equations)
    if isinstance(node, tuple) and not _same(parts := [_rewrite(part) for part in node], node):
        return type(node)(*parts) if hasattr(node, "_fields") else tuple(parts)
    return node


def _rewrite_equation(equation: Any) -> Any:
    name = equation.primitive.name
    if name not in ON_MATRICES and name != "tridiagonal_solve":
        params = {key: _rewrite(value) for key, value in equation.params.items()}
        return equation if _same(params.values(), equation.params.values()) else equation.replace(params=params)
    shapes = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in equation.invars]
    batch = shapes[0 if name in ON_MATRICES else -1].shape[:-2]
    if math.prod(batch) <= 1:
        return equation

    @jax.jit
    def loop(*operands: Any) -> Any:
        flat = [operand.reshape(math.prod(batch), *operand.shape[len(batch) :]) for operand in operands]
        results = jax.lax.map(lambda one: equation.primitive.bind(*one, **equation.params), flat)
        return jax.tree.map(lambda result: result.reshape(*batch, *result.shape[1:]), results)

    (call,) = jax.make_jaxpr(loop)(*shapes).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _same(new: Any, old: Any) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))
