"""This machine's measured rates, from which each workload's floor follows."""

import os
import platform
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def timed(function: Callable[[], Any], clock: Callable[[], float] = time.perf_counter) -> tuple[float, Any]:
    began = clock()
    result = function()
    return clock() - began, result


def fastest(function: Callable[[], Any], repeats: int = 3, clock: Callable[[], float] = time.perf_counter) -> float:
    return min(timed(function, clock)[0] for _ in range(repeats))


def name() -> str:
    device = jax.devices()[0]
    if device.platform != "cpu":
        return f"{jax.device_count()} x {device.device_kind}, jax {jax.__version__}"
    lines = Path("/proc/cpuinfo").read_text().splitlines() if Path("/proc/cpuinfo").exists() else []
    model = next((line.split(":")[1].strip() for line in lines if "model name" in line), platform.machine())
    return f"{model}, {os.cpu_count()} cores, jax {jax.__version__}"


def rates() -> dict[str, float]:
    """Per second, in float64, with every core busy. The keys are the fields of `Work`."""
    on_cpu = jax.default_backend() == "cpu"
    side, length, streams = (1024, 2**14, os.cpu_count() or 1) if on_cpu else (8192, 2**24, 1)

    def rate(step: Callable[[Any], Any], start: Callable[[], Any], amount: float, turns: int) -> float:
        loop = jax.jit(lambda value: jax.lax.fori_loop(0, turns, lambda _, value: step(value), value))

        def run(_: int) -> None:
            with jax.enable_x64(True):
                jax.block_until_ready(loop(start()))

        with ThreadPoolExecutor(streams) as pool:
            return amount * turns * streams / fastest(lambda: list(pool.map(run, range(streams))), 5)

    matrix = np.full((side, side), 1 / side)
    flops = rate(lambda a: a @ a, lambda: matrix, 2 * side**3, 4)
    return {
        "flops": max(flops, 2 * side**3 / fastest(lambda: matrix @ matrix, 5)) if on_cpu else flops,
        "random_words": rate(
            lambda words: jax.random.bits(jax.random.key(words[0] >> 1), (length,), jnp.uint64),
            lambda: np.zeros(length, np.uint64),
            length,
            500,
        ),
        "functions": rate(lambda x: jnp.exp(-x), lambda: np.ones(length), length, 2000),
    }
