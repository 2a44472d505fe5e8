"""The host's work per replicate in a long run that is planned for an H100, while the device does nothing."""

import time
from typing import Any
from unittest import mock

import jax
import numpy as np

from benchmarks import h100
from benchmarks.simulations import sweep
from jaxsl.engine.compiling import Executable

REPLICATES = 10**9
TARGET = 2
"""In nanoseconds."""


def nanoseconds(run: Any, declined_share: float) -> float:
    """`run` takes the number of replicates. Planning and reading the result count too."""
    call, results = Executable.__call__, {}

    def do_nothing(program: Executable, *inputs: Any) -> Any:
        """The first call runs no chunk, only to give results of the right shapes. The others repeat them."""
        if program not in results:
            tallies, count, declined, kept = call(program, *inputs[:-1], np.int32(0))
            if declined_share and not results:
                declined = jax.device_put(np.random.default_rng(0).random(declined.shape) < declined_share)
            results[program] = tallies, declined.sum(axis=(1, 2)) if declined_share else count, declined, kept
        return results[program]

    def time_once() -> float:
        results.clear()
        began = time.perf_counter()
        run(REPLICATES)
        return time.perf_counter() - began

    with h100.planning(), mock.patch.object(Executable, "__call__", do_nothing):
        return min(time_once() for _ in range(2)) / REPLICATES * 1e9


def report() -> None:
    run = sweep().run
    print("\nThe host's work per replicate of sweep, planned for an H100, with a device step that does nothing:")
    for label, share in ("none declined", 0), ("1 in 100 declined", 0.01):
        found = nanoseconds(run, share)
        print(f"  {label}: {found:.2f} ns (target {TARGET}{'' if found <= TARGET else ', MISSED'})")


if __name__ == "__main__":
    report()
