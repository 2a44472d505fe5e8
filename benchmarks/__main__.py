"""Times jaxsl's public calls beside their peers, and checks that the answers agree. Exits 1 if any do not."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks import first_answers, integer_grids
from benchmarks.first_studies import STUDIES

FLOAT32_TARGET = 1.5
STRETCHES = {
    "stated size": (0.1, [1, 1, None]),
    "10 x replicates": (1, [1, 1, None]),
    "10 x rows": (0.1, [10, 1, None]),
    "10 x grid": (0.1, [1, 10, None]),
    "300 columns": (None, [1, 1, 300]),
}
LEARNER_STRETCHES = {"stated size": (0.25, []), "10 x rows": (0.02, [10]), "10 x columns": (0.02, [1, 1, None, 10])}


def measure(*call: Any) -> dict[str, Any]:
    command = [sys.executable, "-m", "benchmarks.measure", json.dumps(call)]
    done = subprocess.run(command, cwd=Path(__file__).parent.parent, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def run_module(name: str, *arguments: str, **environment: str) -> int:
    command = [sys.executable, "-m", f"benchmarks.{name}", *arguments]
    return subprocess.run(command, cwd=Path(__file__).parent.parent, env=os.environ | environment).returncode


def duration(seconds: float) -> str:
    scale, unit = next(((s, u) for s, u in ((1, "s"), (1e-3, "ms"), (1e-6, "us")) if seconds >= s), (1e-9, "ns"))
    return f"{seconds / scale:.3g} {unit}"


def floor(report: dict[str, Any], rates: dict[str, float]) -> float:
    return sum(amount / rates[kind] for kind, amount in report["work"].items())


def verdict(gap: float) -> str:
    return "agrees" if gap <= 1 else f"DISAGREES ({gap:.1f} times what is allowed)"


def break_even(name: str, report: dict[str, Any], peer: dict[str, Any]) -> int:
    """The count at which a first call takes as long as the peer. A shorter run compiles less, so that is measured."""
    gain = peer["seconds"] - report["seconds"]
    count = int(report["compile"] / gain) + 1
    for _ in range(2 if report["count"] > 1 and count < 2**15 else 0):
        count = max(count, 2)
        count = int((measure("first", name, count)["seconds"] - count * report["seconds"]) / gain) + 1
    return count


def race(name: str, rates: dict[str, float]) -> bool:
    report = measure("race", name)
    seconds, unit = report["seconds"], "training set" if report["count"] > 1 else "call"
    print(
        f"\n{name}: {duration(seconds)} per {unit}, {floor(report, rates) / seconds:.0%} of the floor's speed; "
        f"{report['compile']:.1f} s more on the first call"
    )
    for peer in report["peers"]:
        ratio = peer["seconds"] / seconds
        overtakes = f"overtaken after {break_even(name, report, peer):,} {unit}s" if ratio > 1 else "never overtaken"
        target = f"target {peer['target']:,}{'' if ratio >= peer['target'] else ', MISSED'}"
        speed = f"{duration(peer['seconds'])}, {ratio:,.1f} x ({target})"
        print(f"  {peer['name']}: {speed}; {overtakes}; {verdict(peer['gap'])}")
    for absent in report["absent"]:
        print(f"  {absent}: not installed")
    ratio = report["float32_ratio"]
    target = f"target {FLOAT32_TARGET}{'' if ratio <= FLOAT32_TARGET else ', MISSED'}"
    print(f"  float32 takes {ratio:.2f} times as long ({target}); {verdict(report['float32_gap'])}")
    if "cpu_gap" in report:
        print(f"  the CPU's result on the same training sets {verdict(report['cpu_gap'])}")
    gaps = [peer["gap"] for peer in report["peers"]] + [report.get(key, 0) for key in ("cpu_gap", "float32_gap")]
    return all(gap <= 1 for gap in gaps)


def scale(name: str, rates: dict[str, float], stretches: dict[str, Any]) -> bool:
    print(f"\n{name}")
    base = None
    for label, (share, size) in stretches.items():
        if base and base["count"] == 1 and "replicates" in label:
            continue
        report = measure("stretch", name, share, size)
        base = base or report
        print(
            f"  {label:16} {duration(report['seconds']):>9} each: time x {report['seconds'] / base['seconds']:,.1f}, "
            f"floor x {floor(report, rates) / floor(base, rates):,.1f}, peak {report['peak'] / 2**20:,.0f} MiB"
        )
    return True


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", help="by default all")
    parser.add_argument("--scaling", action="store_true", help="stretch each workload, instead of timing its peers")
    parser.add_argument("--traffic", action="store_true", help="count an H100's launches and bytes; needs no card")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    if options.traffic:
        sys.exit(run_module("traffic", *options.workloads, JAX_PLATFORMS="cpu"))
    machine = measure("describe")
    known = [
        *machine["workloads"],
        *([] if options.scaling else [*STUDIES, "integer-grids", "host", "pipelines", "estimation"]),
    ]
    if unknown := set(options.workloads) - set(known):
        parser.error(f"no workload {unknown.pop()!r}; choose from {', '.join(known)}")
    rates = machine["rates"]
    print(
        f"{machine['name']}: {rates['flops'] / 1e9:,.0f} GFLOP/s, {duration(1 / rates['random_words'])} per random "
        f"word, {duration(1 / rates['functions'])} per exp"
    )
    agreed = []
    for name in options.workloads or known:
        if name == "integer-grids":
            integer_grids.report()
        elif name == "host":
            agreed.append(run_module("host", JAX_PLATFORMS="cpu") == 0)
        elif name in ("pipelines", "estimation"):
            agreed.append(run_module(name) == 0)
        elif options.scaling:
            agreed.append(scale(name, rates, LEARNER_STRETCHES if name in machine["learners"] else STRETCHES))
        else:
            agreed.append(first_answers.race(name) if name in STUDIES else race(name, rates))
    sys.exit(0 if all(agreed) else 1)


if __name__ == "__main__":
    main()
