"""Compiles each workload for an H100, with no card, and counts what it would launch and move. It times nothing."""

import importlib.util
import shutil
import sys
from typing import Any

import jax

import jaxsl as sl
from benchmarks import h100
from benchmarks.kernels import Launches, launches_per_chunk
from benchmarks.measure import WORKLOADS
from benchmarks.speed_map.papers import STUDIES
from jaxsl.engine import chunks, program
from jaxsl.engine.job import Job
from jaxsl.runtime.effort import Effort
from jaxsl.runtime.pytrees import signature

REPLICATES = 10**8
TARGETS = {"readme": 40, "sweep": 30, "lda-boot": 70, "sgd": 250}
"""In kB per replicate."""
NAMES = ["readme", *WORKLOADS, *STUDIES]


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


def report(name: str, largest: int) -> None:
    """Counts the first fitter of the study. A short run on this machine shows how many replicates that one accepts."""
    if name in STUDIES:
        race = STUDIES[name][0]()
        run, few = race.run, race.count
    else:
        run = readme_study if name == "readme" else WORKLOADS[name]().run
        few = 64 if name in ("mlp", "forest") else 4096  # these two are slow to fit
    is_folds = name.endswith("cv")
    kernels, size = h100.with_jobs(
        lambda: run(REPLICATES), lambda chains: per_replicate(chains[0][0], 10 if is_folds else REPLICATES)
    )
    kilobytes, target = sum(kernel.bytes for kernel in kernels) / 1000, TARGETS.get(name)
    verdict = f" (target {target}{'' if kilobytes <= target else ', MISSED'})" if target else ""
    with h100.planning():
        fitted_by = run(few).fitted_by
    shares = ", ".join(f"{fitter} {count / sum(fitted_by.values()):.1%}" for fitter, count in fitted_by.items())
    print(
        f"{name}: {sum(kernel.count for kernel in kernels):,} launches per chunk of {size:,}; "
        f"{kilobytes:,.1f} kB per {'fold' if is_folds else 'replicate'}{verdict}; fitted by {shares}"
    )
    for kernel in kernels[:largest]:
        print(f"  {kernel.bytes:12,} B in {kernel.count:,} of {kernel.label}")


def main(names: list[str]) -> None:
    if unknown := set(names) - set(NAMES):
        sys.exit(f"No workload {unknown.pop()!r}; choose from {', '.join(NAMES)}.")
    if not importlib.util.find_spec("jax_plugins") or not shutil.which("ptxas"):
        plugins = " ".join(f"jax-cuda13-{part}=={jax.__version__}" for part in ("pjrt", "plugin"))
        sys.exit(f"This needs JAX's CUDA compiler. Put CUDA's ptxas on PATH, and run: pip install --no-deps {plugins}")
    print(f"Compiled for an H100 by jax {jax.__version__}, and not run. These are counts, not timings.")
    for name in names or NAMES:
        report(name, largest=10 if names else 0)


if __name__ == "__main__":
    main(sys.argv[1:])
