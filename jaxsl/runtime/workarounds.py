"""Workarounds for faults of jax 0.10 on a CPU. Delete this file when pyproject.toml requires jax 0.11.

There, a batched LAPACK call hands its matrices to a thread pool and waits, in a thread of that same pool. Two such
calls at once, from one program, two devices or two Python threads, can fill the pool and wait for ever. A call on
a single matrix runs in place, so every batched call is rewritten as a loop. That covers users' models too.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.extend.core

_FACTORISATIONS = {"cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "lu", "qr", "schur", "svd", "tridiagonal"}
ON_MATRICES = _FACTORISATIONS | {"householder_product", "ormqr", "triangular_solve"}


def one_matrix_at_a_time(equation: Any) -> Callable[..., Any] | None:
    """What to compute in place of an equation, if it is a batched LAPACK call."""
    name = equation.primitive.name
    if jax.__version_info__ >= (0, 11) or (name not in ON_MATRICES and name != "tridiagonal_solve"):
        return None
    batch = equation.invars[0 if name in ON_MATRICES else -1].aval.shape[:-2]

    def loop(*operands: Any) -> Any:
        flat = [operand.reshape(math.prod(batch), *operand.shape[len(batch) :]) for operand in operands]
        results = jax.lax.map(lambda one: equation.primitive.bind(*one, **equation.params), flat)
        return jax.tree.map(lambda result: result.reshape(*batch, *result.shape[1:]), results)

    return loop if math.prod(batch) > 1 else None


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


def top_k_in_any_order(values: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """`top_k`, with equal values in any order. To keep their order, a GPU would sort everything once `k` is over 16."""
    options = {"is_stable": False} if "is_stable" in inspect.signature(jax.lax.top_k).parameters else {}
    return jax.lax.top_k(values, k, **options)
