"""Workarounds for faults of jax 0.10 on a CPU. Delete this file when pyproject.toml requires jax 0.11.

There, a batched LAPACK call hands its matrices to a thread pool and waits, in a thread of that same pool. Two such
calls at once, from one program, two devices or two Python threads, can fill the pool and wait for ever. A call on
a single matrix runs in place, so every batched call is rewritten as a loop. That covers users' models too.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.extend.core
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


_SMALL_LOOP_BYTES = 1024  # XLA turns a loop that touches fewer into one kernel


def compiler_options(program: Any = None) -> dict[str, Any]:
    """The older code generator, which compiles in half the time and gives code as fast.

    Given the jaxpr of a `program` for the CPU, also keep its optimisation barriers, which jax 0.10 would drop before
    it fuses. But a loop that becomes one kernel cannot hold a barrier, and would fail to compile.
    """
    if jax.__version_info__ >= (0, 11):
        return {}
    keeps_barriers = program is not None and not _has_barrier_in_small_loop(program)
    barriers = {"xla_disable_hlo_passes": "cse_barrier_expander"} if keeps_barriers else {}
    return {"xla_cpu_use_fusion_emitters": False} | barriers


def _has_barrier_in_small_loop(jaxpr: Any, in_loop: bool = False) -> bool:
    """A loop touches at least what passes through its barrier."""
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name == "optimization_barrier" and in_loop:
            sizes = (variable.aval.size * variable.aval.dtype.itemsize for variable in equation.outvars)
            if sum(sizes) < _SMALL_LOOP_BYTES:
                return True
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            if _has_barrier_in_small_loop(inner, in_loop or name in ("scan", "while")):
                return True
    return False
