"""Compiler options for jax 0.10 on a CPU. jax 0.11 ends the need for them."""

from typing import Any

import jax
import jax.extend.core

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
