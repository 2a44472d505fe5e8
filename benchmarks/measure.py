"""Measures one thing in this process, and prints it as JSON. A new process each time makes first calls honest."""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from benchmarks import bootstraps, folds, learners, machine, simulations
from benchmarks.machine import fastest, timed
from benchmarks.workload import Peer, Workload, disagreement

WORKLOADS = {
    "sweep": simulations.sweep,
    "path": simulations.path,
    "ridge-boot": bootstraps.ridge_boot,
    "logistic-boot": bootstraps.logistic_boot,
    "lda-boot": bootstraps.lda_boot,
    "cv": folds.cv,
    "logistic-cv": folds.logistic_cv,
    "sgd": bootstraps.sgd,
    "mlp": simulations.mlp,
    "bumps": simulations.bumps,
    "neighbours": learners.neighbours,
    "lasso": learners.lasso,
    "depths": learners.depths,
    "unpruned": learners.unpruned,
    "forest": learners.forest,
    "kernel": learners.kernel,
}
_GPU_FACTOR = 50  # a GPU needs this many more training sets to be busy


def race(name: str) -> dict[str, Any]:
    workload, on_gpu = WORKLOADS[name](), jax.default_backend() != "cpu"
    count = workload.count * (_GPU_FACTOR if on_gpu and workload.count > 1 else 1)
    first_call, result = timed(lambda: workload.run(count))
    seconds = fastest(lambda: workload.run(count))
    report = {
        "seconds": seconds / count,
        "compile": max(first_call - seconds, 0),
        "count": count,
        "work": workload.work._asdict(),
        "peers": [
            _race_peer(peer, result, partial(workload.run, count), seconds / count)
            for peer in workload.peers
            if peer.available
        ],
        "absent": [peer.name for peer in workload.peers if not peer.available],
    }
    report |= _in_float32(workload, count, result)
    return report | {"cpu_gap": _gap_to_cpu(workload, count)} if on_gpu else report


def first(name: str, count: int) -> dict[str, float]:
    workload = WORKLOADS[name]()
    return {"seconds": timed(lambda: workload.run(count))[0]}


def _race_peer(peer: Peer, result: Any, run: Callable[[], Any], ours: float) -> dict[str, Any]:
    """`run` is jaxsl's call, which gave `result` in a wall time of `ours` per training set."""
    clock, name = time.perf_counter, peer.name
    if peer.by_cpu_time and jax.default_backend() == "cpu":
        clock, name = time.process_time, f"{name}, in CPU time"
        ours = fastest(run, 2, clock) / result.replicates
    seconds, answer = timed(lambda: peer.run(peer.count), clock)
    if seconds < 10 or peer.by_cpu_time:  # the first call of a compiled loop compiles it
        seconds = min(seconds, fastest(lambda: peer.run(peer.count), 2, clock))
    seconds, gap = seconds / peer.count, disagreement(result, answer, peer.count)
    return {"name": name, "seconds": seconds, "ratio": seconds / ours, "target": peer.target, "gap": gap}


def _in_float32(workload: Workload, count: int, result: Any) -> dict[str, float]:
    """The precisions take turns, because a shared machine's speed drifts by more than they differ."""
    single = workload.run(count, dtype="float32")
    calls = lambda: workload.run(count, dtype="float32"), lambda: workload.run(count)
    in_single, in_double = np.min([[timed(call)[0] for call in calls] for _ in range(3)], axis=0)
    return {
        "float32_ratio": float(in_single / in_double),
        "float32_gap": disagreement(result, {"error": single.error}, count),
    }


def _gap_to_cpu(workload: Workload, count: int) -> float:
    on_card = workload.run(few := min(count, 256))
    with jax.default_device(jax.devices("cpu")[0]):
        on_host = workload.run(few)
    trusted = ~np.asarray(getattr(on_host, "unreliable", np.zeros(on_host.error.shape, dtype=bool)))
    return float(np.abs(on_card.error / on_host.error - 1)[trusted].max() / 1e-6)


def describe() -> dict[str, Any]:
    return {"name": machine.name(), "rates": machine.rates(), "workloads": list(WORKLOADS)}


if __name__ == "__main__":
    function, *arguments = json.loads(sys.argv[1])
    print(json.dumps({"race": race, "first": first, "describe": describe}[function](*arguments)))
