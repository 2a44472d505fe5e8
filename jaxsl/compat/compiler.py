"""Compiler options for jax 0.10 on a CPU. jax 0.11 ends the need for them."""

from typing import Any

import jax


def compiler_options(platform: str | None = None) -> dict[str, Any]:
    """The older code generator, which compiles in half the time and gives code as fast.

    With `platform="cpu"`, also keep optimisation barriers, which jax 0.10 would drop before it fuses. A very small
    loop must then stay a loop: turned into one kernel, it cannot hold a barrier, and fails to compile.
    """
    if jax.__version_info__ >= (0, 11):
        return {}
    passes = "cse_barrier_expander,small-while-loop-hoisting"
    barriers = {"xla_disable_hlo_passes": passes} if platform == "cpu" else {}
    return {"xla_cpu_use_fusion_emitters": False} | barriers
