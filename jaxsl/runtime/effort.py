"""How hard to compile a program: optimising it must not take longer than it saves.

The choice is read from the program's shapes, never from a clock, so the same call always gives the same bits.
"""

import math
import re
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.extend.core

from jaxsl.runtime.workarounds import compiler_options

USUAL_TURNS = 20
"""Assumed for a loop of unknown length. Newton's method takes about this many at most."""

LEAST_WORK_IN_FULL = 2e11
"""Beside moderate effort, full effort compiles for seconds longer, and runs about a tenth faster."""

_ENTRY_COSTS = {"random_bits": 25, "random_split": 25, "erf_inv": 25} | dict.fromkeys(
    ("reshape", "scatter", "optimization_barrier", "jit"), 0
)
"""Of one entry of an operation's output, where that is far from the cost of an addition."""


class Computed(NamedTuple):
    """One array that a program computes."""

    entries: int
    bytes: int
    work: int
    """Its entries, times their cost, times the turns of the loops around it. Optimised, a unit takes about 0.5 ns."""


def at_most(turns: int) -> Any:
    """A context that tells `computed_arrays` how long the `while_loop` within it may be."""
    return jax.named_scope(f"turns_{turns}")


def only_if(needed: Any, compute: Callable[[], Any], otherwise: Any) -> Any:
    """`compute()` if `needed`. Under `vmap` a `cond` would always compute it; this does not if no member needs it."""
    with at_most(1):
        return jax.lax.while_loop(lambda state: state[0], lambda _: (False, compute()), (needed, otherwise))[1]


def computed_arrays(jaxpr: Any, most_turns: float = math.inf, turns: int = 1) -> Iterator[Computed]:
    """`most_turns` caps what is assumed of one `while_loop`, and `turns` is how often the jaxpr itself runs."""
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name == "jit" and _ENTRY_COSTS.get(equation.params["name"]):  # as `cpu_random.py` has rewritten it
            name = equation.params["name"]
        for variable in equation.outvars:
            if hasattr(variable.aval, "dtype"):
                entries = math.prod(variable.aval.shape)
                work = entries * turns * _ENTRY_COSTS.get(name, 1)
                yield Computed(entries, entries * variable.aval.dtype.itemsize, work)
        if _ENTRY_COSTS.get(name):
            continue
        repeats = equation.params["length"] if name == "scan" else 1
        if name == "while":
            stated = re.findall(r"turns_(\d+)", str(equation.source_info.name_stack))
            repeats = int(min(int(stated[-1]), most_turns)) if stated else USUAL_TURNS
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from computed_arrays(inner, most_turns, turns * max(repeats, 1))


def break_even(operations: int) -> float:
    """The work on which moderate effort saves as much time as it takes, in a program of this length.

    Measured on the built-in models, the time that it takes grows with about the square of the length.
    """
    return 5e7 + 1500 * operations**2


class Effort(IntEnum):
    LEAST = 0
    """No optimisation. It compiles in about a fifth of the full time, and runs about four times slower."""
    MODERATE = 1
    """Vectorised loops, without the passes that cost most. It takes two to four times as long to compile."""
    FULL = 2

    @staticmethod
    def for_work(work: float, operations: int) -> "Effort":
        """For a program of so many operations, which will do this much work in all its calls together."""
        if work < break_even(operations):
            return Effort.LEAST
        return Effort.MODERATE if work < LEAST_WORK_IN_FULL else Effort.FULL

    def options(self, cpu_program: Any = None) -> dict[str, Any]:
        # XLA would use half of each register where a CPU has 512 bits.
        options = compiler_options(cpu_program) | {"xla_cpu_prefer_vector_width": 512}
        if self is Effort.FULL:
            return options
        return options | {
            "xla_backend_optimization_level": self.value,
            "xla_llvm_disable_expensive_passes": True,
            "xla_cpu_parallel_codegen_split_count": 1,  # splitting a small program costs more than it saves
        }
