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
from benchmarks.workload import duration

FLOAT32_TARGET = 1.5


def measure(*call: Any) -> dict[str, Any]:
    command = [sys.executable, "-m", "benchmarks.measure", json.dumps(call)]
    done = subprocess.run(command, cwd=Path(__file__).parent.parent, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def run_module(name: str, *arguments: str, **environment: str) -> int:
    command = [sys.executable, "-m", f"benchmarks.{name}", *arguments]
    return subprocess.run(command, cwd=Path(__file__).parent.parent, env=os.environ | environment).returncode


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
        ratio, target = peer["ratio"], peer["target"]
        gains = ratio > 1 and peer["seconds"] > seconds
        overtakes = f"overtaken after {break_even(name, report, peer):,} {unit}s" if gains else "never overtaken"
        speed = f"{duration(peer['seconds'])}, {ratio:,.{1 if ratio > 3 else 2}f} x"
        speed += f" (target {target:,}{'' if ratio >= target else ', MISSED'})" if target else ""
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


def speed_map(options: argparse.Namespace) -> bool:
    from benchmarks.speed_map import report  # it imports JAX, which the other commands leave to their processes

    if options.draw:
        report.draw(options.figures)
        return True
    if options.papers:
        return report.run_papers(options.workloads, options.figures, options.budget or 60)
    return report.run_map(options.workloads, options.figures, options.budget or 20)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", help="by default all; for --map, learners, simulated or resampled, and shapes: 500x50"
    )
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--map", action="store_true", help="every learner at nine shapes, beside its fastest peer")
    modes.add_argument("--papers", action="store_true", help="paper-size studies and single calls, with their marks")
    modes.add_argument("--draw", action="store_true", help="draw the map again from its saved figures")
    modes.add_argument("--traffic", action="store_true", help="count an H100's launches and bytes; needs no card")
    parser.add_argument("--budget", type=float, help="most seconds for one call: 20 for --map, and 60 for --papers")
    parser.add_argument(
        "--figures", type=Path, default="speed_map.json", help="the file that those add to; the picture goes beside it"
    )
    options = parser.parse_intermixed_args()
    sys.stdout.reconfigure(line_buffering=True)  # pyright: ignore[reportAttributeAccessIssue]
    if options.map or options.papers or options.draw:
        sys.exit(0 if speed_map(options) else 1)
    if options.traffic:
        sys.exit(run_module("traffic", *options.workloads, JAX_PLATFORMS="cpu"))
    machine = measure("describe")
    known = [*machine["workloads"], *STUDIES, "integer-grids", "host", "pipelines", "estimation"]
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
        else:
            agreed.append(first_answers.race(name) if name in STUDIES else race(name, rates))
    sys.exit(0 if all(agreed) else 1)


if __name__ == "__main__":
    main()
