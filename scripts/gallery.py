"""What the scripts of the gallery share: their command line, and how they save a picture."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def options(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help="where to write the picture")
    parser.add_argument("--tiny", action="store_true", help="a few cells and replicates, to see that the script runs")
    found = parser.parse_args()
    found.folder.mkdir(parents=True, exist_ok=True)
    return found


def log_axis(ax: Any, label: str, ticks: list[int]) -> None:
    ax.set(xscale="log", xlabel=label)
    ax.set_xticks(ticks, list(map(str, ticks)))
    ax.minorticks_off()


@contextmanager
def picture(path: Path, panels: int, rows: int = 1) -> Iterator[Any]:
    """Rows of `panels` axes each, which are saved on leaving."""
    figure = Figure(figsize=(12, 4.2 * rows), layout="constrained")
    axes = figure.subplots(rows, panels)
    yield axes
    for ax in axes.flat:
        ax.spines[["top", "right"]].set_visible(False)
        if ax.get_legend() is None:
            ax.legend(frameon=False, fontsize=9)
    figure.savefig(path, dpi=85)
