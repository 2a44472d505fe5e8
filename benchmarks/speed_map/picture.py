"""The map as one picture: a line for each learner, and a column for each source and shape."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

ROWS = 50, 500, 5000
COLUMNS = 5, 50, 500
SOURCES = "simulated", "resampled"

_WIDEST_RATIO = 30  # beyond it, and below its reciprocal, the colour changes no more
_LABELS = {"over budget": "over\nbudget", "undefined": "no fit", "disagrees": "answers\ndiffer"}


def cell_name(learner: str, source: str, rows: int, columns: int) -> str:
    return f"{learner} {source} {rows}x{columns}"


def draw(cells: dict[str, dict[str, Any]], learners: list[str], path: Path) -> None:
    """Of these learners, those that have a cell. A cell that has not been run is left blank."""
    learners = [learner for learner in learners if any(name.split()[0] == learner for name in cells)] or learners
    figure = Figure(figsize=(13, 1.8 + 0.4 * len(learners)), layout="constrained")
    panels = figure.subplots(1, len(SOURCES) * len(ROWS), sharey=True)
    colours = {"cmap": colormaps["RdBu"].with_extremes(bad="0.85"), "norm": LogNorm(1 / _WIDEST_RATIO, _WIDEST_RATIO)}
    for panel, (source, rows) in zip(panels, itertools.product(SOURCES, ROWS), strict=True):
        ratios = np.full((len(learners), len(COLUMNS)), np.nan)
        for line, place in np.ndindex(ratios.shape):
            if (cell := cells.get(cell_name(learners[line], source, rows, COLUMNS[place]))) is None:
                continue
            if cell["outcome"] == "timed":
                ratios[line, place] = ratio = cell["ratio"]
                label, style = _rounded(ratio), {"size": 10, "color": "black" if 1 / 8 < ratio < 8 else "white"}
            else:
                label, style = _LABELS.get(cell["outcome"], cell["outcome"]), {"size": 7.5, "color": "0.25"}
            panel.text(place + 0.5, line + 0.5, label, ha="center", va="center", **style)
        panel.pcolormesh(ratios, edgecolors="white", **colours)
        panel.set_title(f"{source}, {rows:,} rows", size=10)
        panel.set_xticks(np.arange(len(COLUMNS)) + 0.5, map(str, COLUMNS))
        panel.set(xlabel="columns", frame_on=False)
        panel.tick_params(length=0)
    panels[0].set_yticks(np.arange(len(learners)) + 0.5, learners)
    panels[0].invert_yaxis()
    machines = "; ".join(sorted({cell["machine"] for cell in cells.values()}))
    figure.suptitle(
        f"The fastest peer's time over jaxsl's: blue where jaxsl is faster, red where it is slower\n{machines}"
    )
    figure.savefig(path, dpi=110)


def _rounded(ratio: float) -> str:
    """A ratio just below 1 must not read as 1."""
    return f"{ratio:,.0f}" if ratio >= 10 else f"{ratio:.1f}" if ratio >= 1 else f"{min(ratio, 0.99):.2f}"
