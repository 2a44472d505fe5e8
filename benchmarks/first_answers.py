"""Times the small studies as whole new processes: what a user waits for a first answer."""

import compileall
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import jaxsl
from benchmarks.first_studies import STUDIES

TRIES = 3


def process(name: str, side: str, cache: str | None = None) -> dict[str, Any]:
    """What one side prints, with the process's `seconds`. The watched side also has those spent `importing`."""
    environment = {key: value for key, value in os.environ.items() if key != "JAX_COMPILATION_CACHE_DIR"}
    setup = f"import jaxsl; jaxsl.cache_compilations({cache!r}); " if cache else ""
    code = f"{setup}from benchmarks.first_studies import main; main({name!r}, {side!r})"
    command = [sys.executable, *["-X", "importtime"] * (side == "watched"), "-c", code]
    began = time.perf_counter()
    done = subprocess.run(command, cwd=Path(__file__).parent.parent, env=environment, capture_output=True, text=True)
    seconds = time.perf_counter() - began
    if done.returncode:
        raise RuntimeError(f"{name} failed:\n{done.stderr[-2000:]}")
    importing = sum(map(int, re.findall(r"^import time: +(\d+)", done.stderr, re.MULTILINE))) / 1e6
    return json.loads(done.stdout) | {"seconds": seconds, "importing": importing}


def covered(spans: list[list[Any]]) -> float:
    """The time during which at least one of the spans lasts."""
    total, reached = 0.0, 0.0
    for _, start, end in sorted(spans, key=lambda span: span[1]):
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total


def split(report: dict[str, Any]) -> str:
    """Compiling counts only while nothing is being traced. Running includes the process's start and exit."""
    tracing = covered([span for span in report["spans"] if "backend_compile" not in span[0]])
    compiling = covered(report["spans"]) - tracing
    running = report["seconds"] - report["importing"] - tracing - compiling
    return (
        f"importing {report['importing']:.2f}, tracing {tracing:.2f}, compiling {compiling:.2f}, running {running:.2f}"
    )


def fastest(reports: list[dict[str, Any]]) -> dict[str, Any]:
    return min(reports, key=lambda report: report["seconds"])


def race(name: str) -> bool:
    """Prints the times, and returns whether the answers agree: within five standard errors of their difference."""
    _, _, peer_name, target = STUDIES[name]
    if peer_name == "mlxtend" and not importlib.util.find_spec("mlxtend"):
        print(f"\n{name}: mlxtend is not installed")
        return True
    compileall.compile_dir(Path(jaxsl.__file__).parent, quiet=1)  # as pip did for the peers
    ours, peer = map(fastest, zip(*((process(name, "ours"), process(name, "peer")) for _ in range(TRIES)), strict=True))
    ratio = ours["seconds"] / peer["seconds"]
    gap = np.max(np.abs(np.subtract(ours["values"], peer["values"])) / (5 * 2**0.5 * np.array(ours["stderr"])))
    print(
        f"\n{name}: {ours['seconds']:.2f} s against {peer['seconds']:.2f} s for {peer_name}, {ratio:.2f} x "
        f"(target {target}{'' if ratio <= target else ', MISSED'}); {'agrees' if gap <= 1 else 'DISAGREES'}"
    )
    print(f"  no cache: {split(fastest([process(name, 'watched') for _ in range(2)]))}")
    with tempfile.TemporaryDirectory() as cache:
        warm = fastest([process(name, "watched", cache) for _ in range(3)][1:])
    print(f"  with a warm cache on disk, {warm['seconds']:.2f} s: {split(warm)}")
    return bool(gap <= 1)
