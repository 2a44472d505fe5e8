"""The commands `--map` and `--papers`: which races they run, and what they print and save."""

import itertools
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from filelock import FileLock

from benchmarks.speed_map import papers, picture
from benchmarks.speed_map.learners import LEARNERS
from benchmarks.speed_map.picture import COLUMNS, ROWS, SOURCES, cell_name
from benchmarks.speed_map.races import Figures, Race, study_race
from benchmarks.speed_map.workers import Workers
from benchmarks.workload import duration


def run_map(words: list[str], path: Path, budget: float) -> bool:
    """Run the cells that the words choose, add them to the file, and draw all that it holds. False if one is wrong."""
    shapes = {f"{n}x{d}": (n, d) for n in ROWS for d in COLUMNS}
    _check_names(words, [*LEARNERS, *SOURCES, *shapes])
    chosen = ([name for name in names if name in words] or names for names in (LEARNERS, SOURCES, shapes))
    races = {
        cell_name(learner, source, *shapes[shape]): partial(_cell, learner, source, *shapes[shape])
        for learner, source, shape in itertools.product(*chosen)
    }
    went_right = _run(races, path, budget)
    draw(path)
    return went_right


def run_papers(names: list[str], path: Path, budget: float) -> bool:
    races = {name: race for name, (race, _) in papers.STUDIES.items()} | papers.SINGLE_CALLS
    _check_names(names, list(races))
    return _run({name: races[name] for name in names or races}, path, budget)


def draw(path: Path) -> None:
    if not path.exists():
        sys.exit(f"There are no figures in {path}. Run --map first.")
    picture.draw(json.loads(path.read_text()), list(LEARNERS), path.with_suffix(".png"))
    print(f"The figures are in {path}, and the picture in {path.with_suffix('.png')}.")


def _check_names(names: list[str], known: list[str]) -> None:
    if unknown := set(names) - set(known):
        sys.exit(f"There is no {unknown.pop()!r}; choose from {', '.join(known)}.")


def _cell(learner: str, source: str, rows: int, columns: int) -> Race:
    return study_race(LEARNERS[learner](rows, columns), rows, columns, resampled=source == "resampled")


def _run(races: dict[str, Callable[[], Race]], path: Path, budget: float) -> bool:
    workers, outcomes = Workers(budget), set()
    print(f"{workers.machine}. A ratio is a peer's time over jaxsl's.")
    for name, figures in workers.run(races):
        if "peers" in figures:
            figures["ratio"] = min(peer["seconds"] for peer in figures["peers"]) / figures["seconds"]
        print(f"{name}: {_describe(name, figures)}")
        with FileLock(path.with_suffix(".lock")):  # another run may be adding to the same file
            saved = json.loads(path.read_text()) if path.exists() else {}
            path.write_text(json.dumps(saved | {name: figures}, indent=1, sort_keys=True))
        outcomes.add(figures["outcome"])
    return not outcomes & {"disagrees", "failed"}


def _describe(name: str, figures: Figures) -> str:
    if "reason" in figures:
        ours = f" (jaxsl takes {duration(figures['seconds'])})" if "seconds" in figures else ""
        return f"{figures['outcome']}: {figures['reason']}{ours}"
    seconds, ratio, peak = figures["seconds"], figures["ratio"], f"peak +{figures['peak'] / 2**20:,.0f} MiB"
    if name in papers.SINGLE_CALLS:
        allowed = papers.seconds_allowed(ratio * seconds)
        text = (
            f"{duration(seconds)} with compiling (mark {duration(allowed)}{', MISSED' * (seconds > allowed)}); {peak}"
        )
    else:
        mark = papers.STUDIES[name][1] if name in papers.STUDIES else None
        verdict = f" (mark {mark}{', MISSED' * (ratio < mark)})" if mark else ""
        text = (
            f"ratio {ratio:.3g}{verdict}; {duration(seconds)} for each of {figures['sets']:,} training sets; "
            f"first call {figures['first_call']:.1f} s; {peak}"
        )
    for peer in sorted(figures["peers"], key=lambda peer: peer["seconds"]):
        fault = "stops short" if peer["may_stop_short"] else "DISAGREES"
        verdict = "" if peer["gap"] <= 1 else f" {fault} by {peer['gap']:.3g} times what is allowed"
        text += f"; {peer['name']} {duration(peer['seconds'])}{verdict}"
    return text
