"""What all plots share. matplotlib is imported on use, and its global settings are never changed."""

import math
import os
import sys
from collections.abc import Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsl.report.table import show

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness.
CYCLE = "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442"
BLUE, ORANGE, GREEN, PINK, SKY, RED, YELLOW = CYCLE
MOST_PANELS = 24

Destination = str | os.PathLike[str] | None
"""The file to write to, if any."""


def panels(
    count: int = 1, size: tuple[float, float] = (6.4, 4.4), ax: "Axes | None" = None, per_row: int = 0, **share: Any
) -> tuple[Any, list[Any]]:
    """A figure and its `count` panels, or the caller's `ax` and its figure.

    pyplot keeps its figures alive and may open windows. So a new figure belongs to it only if the caller already uses
    pyplot, or is in a notebook.
    """
    if ax is not None:
        if count > 1:
            raise ValueError(f"This plot has {count} panels, so it cannot be drawn on one ax. Leave ax out.")
        return ax.figure, [ax]
    if count > MOST_PANELS:
        raise ValueError(f"This plot would have {count} panels, and the limit is {MOST_PANELS}. Plot from to_frame().")
    columns = per_row or columns_for(count)
    rows = math.ceil(count / columns)
    shrink = 1.0 if count == 1 else 0.78
    options = {"figsize": (size[0] * columns * shrink, size[1] * rows * shrink), "layout": "constrained"}
    if "matplotlib.pyplot" in sys.modules or "ipykernel" in sys.modules:
        import matplotlib.pyplot as plt

        figure = plt.figure(**options)
    else:
        from matplotlib.figure import Figure

        figure = Figure(**options)
    axes = figure.subplots(rows, columns, squeeze=False, **share).ravel().tolist()
    for unused in axes[count:]:
        unused.remove()
    for one in axes[:count]:
        one.spines[["top", "right"]].set_visible(False)
    return figure, axes[:count]


def columns_for(panels: int) -> int:
    """How many panels to put in a row: up to three, but four make a square."""
    return min(panels, 2 if panels == 4 else 3)


def finish(figure: "Figure", path: Destination) -> "Figure":
    """Return the figure, after saving it to `path` if there is one."""
    if path is not None:
        figure.savefig(path, dpi=150)
    return figure


def plain(text: Any) -> str:
    """Text that matplotlib will not read as mathematics, nor hide from a legend."""
    text = show(text).replace("$", r"\$")
    return " " + text if text.startswith("_") else text


def is_numeric(values: Sequence[Any]) -> bool:
    """Whether all the values have a place on a number line."""
    return all(isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value) for value in values)


def x_positions(ax: Any, name: str, values: Sequence[Any]) -> np.ndarray:
    """Label the x axis for a grid key, with a logarithmic scale if its values call for one, and place the values."""
    ax.set_xlabel(plain(name))
    if not is_numeric(values):
        ax.set_xticks(range(len(values)), [plain(value) for value in values])
        ax.set_xlim(-0.5, len(values) - 0.5)
        return np.arange(len(values))
    x = np.array(values, dtype=float)
    positive = np.sort(x[x > 0])
    # Values such as 0.1, 1, 10 span a wide range, and crowd at its low end. Those such as 1, 2, ..., 20 do not crowd.
    is_geometric = len(positive) > 2 and positive[-1] >= 15 * positive[0] and np.median(positive) < positive[-1] / 3
    if is_geometric and x.min() > 0:
        ax.set_xscale("log")
    elif is_geometric and x.min() == 0:
        ax.set_xscale("symlog", linthresh=positive[0])  # linear below the least positive value, to make room for 0
    elif (x % 1 == 0).all():
        ax.xaxis.get_major_locator().set_params(integer=True)
    return x
