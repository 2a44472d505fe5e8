"""Compiles each workload for an H100, with no card, and counts what it would launch and move. It times nothing."""

import sys
from collections.abc import Callable
from typing import Any

import jaxsl as sl
from benchmarks import h100
from benchmarks.kernels import Launches, launches_per_chunk
from benchmarks.measure import WORKLOADS
from benchmarks.workload import Size
from jaxsl.core.effort import Effort
from jaxsl.core.trees import signature
from jaxsl.engine import chunks, program
from jaxsl.engine.job import Job

REPLICATES = 10**8
TARGETS = {"readme": 40, "sweep": 30, "lda-boot": 70, "sgd": 250}
"""In kB per replicate."""
NAMES = ["readme", *WORKLOADS]
INSTALL = "pip install --no-deps jax-cuda13-pjrt=={0} jax-cuda13-plugin=={0}, and put CUDA's ptxas on PATH"


def readme_study(count: int) -> Any:
    model, problem = sl.LinearRegression(sl.Polynomial(1)), sl.problems.sine(n_train=100)
    return sl.bias_variance(model, problem, grid={"degree": range(10)}, replicates=count, progress=False)


def compiled_text(job: Job, replicates: int) -> tuple[str, int]:
    """The program, and the number of replicates in its chunk."""
    chunk = chunks.plan(chunks.measure(signature(job)), replicates, None)
    traced = program.trace(signature(job), chunk, (h100.compile_target(),), "cuda")[0]
    return traced.lower().compile(Effort.FULL.options()).as_text(), chunk.size


def per_replicate(job: Job, replicates: int) -> tuple[list[Launches], int]:
    text, size = compiled_text(job, replicates)
    return [kernel._replace(bytes=kernel.bytes // size) for kernel in launches_per_chunk(text)], size


def report(name: str, largest: int = 0) -> None:
    """Counts the first fitter of the study. A short run on this machine shows how many replicates that one accepts."""
    run: Callable[[int], Any] = readme_study if name == "readme" else WORKLOADS[name](Size()).run
    is_folds = name.endswith("cv")
    kernels, size = h100.with_jobs(
        lambda: run(REPLICATES), lambda chains: per_replicate(chains[0][0], 10 if is_folds else REPLICATES)
    )
    kilobytes, target = sum(kernel.bytes for kernel in kernels) / 1000, TARGETS.get(name)
    verdict = f" (target {target}{'' if kilobytes <= target else ', MISSED'})" if target else ""
    with h100.planning():
        fitted_by = run(64 if name == "mlp" else 4096).fitted_by
    shares = ", ".join(f"{fitter} {count / sum(fitted_by.values()):.1%}" for fitter, count in fitted_by.items())
    print(
        f"{name}: {sum(kernel.count for kernel in kernels):,} launches per chunk of {size:,}; "
        f"{kilobytes:,.1f} kB per {'fold' if is_folds else 'replicate'}{verdict}; fitted by {shares}"
    )
    for kernel in kernels[:largest]:
        print(f"  {kernel.bytes:12,} B in {kernel.count:,} of {kernel.label}")


if __name__ == "__main__":
    report(sys.argv[1], *map(int, sys.argv[2:]))
