"""The picture of bias and variance for one input: a few fits, their mean and spread, and the truth."""

from typing import TYPE_CHECKING

import numpy as np

from jaxsl.report.canvas import BLUE, ORANGE, Destination, finish, panels, plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def plot_fits(
    x: np.ndarray,
    fits: np.ndarray,
    mean: np.ndarray,
    spread: np.ndarray,
    target: np.ndarray,
    *,
    observed: bool,
    title: str,
    x_label: str,
    path: Destination,
    ax: "Axes | None",
) -> "Figure":
    """Draw `fits`, one to a row, over a band of `mean` ± 2 `spread`. All have a value at each point of `x`.

    `target` is drawn as data if it was `observed`, and otherwise as the true curve.
    """
    figure, (panel,) = panels(ax=ax)
    points, first, place = np.unique(x, return_index=True, return_inverse=True)
    mean, spread = _pooled(mean, place), _pooled(spread, place)
    band = mean - 2 * spread, mean + 2 * spread
    panel.fill_between(points, *band, color=ORANGE, alpha=0.25, linewidth=0, label="± 2 sd")
    for line in panel.plot(points, fits[:, first].T, color=ORANGE, linewidth=0.6, alpha=0.7)[:1]:
        line.set_label(f"{len(fits)} of the fits")
    panel.plot(points, mean, color=BLUE, linewidth=2, label="mean fit", zorder=4)
    if observed:
        panel.plot(x, target, ".", color="black", markersize=3, alpha=0.5, label="data")
    else:
        panel.plot(points, target[first], color="black", linestyle="--", label="truth", zorder=5)
    low, high = panel.get_ylim()
    reach = np.ptp(target) + 2 * np.nanmedian(spread)  # wild fits at the edges must not flatten the rest
    if reach > 0:
        panel.set_ylim(
            max(low, min(target.min(), np.nanmedian(mean)) - reach / 2),
            min(high, max(target.max(), np.nanmedian(mean)) + reach / 2),
        )
    panel.set(xlabel=plain(x_label), ylabel="response")
    panel.set_title(plain(title), fontsize=10)
    panel.legend(frameon=False, fontsize=9)
    return finish(figure, path)


def _pooled(values: np.ndarray, place: np.ndarray) -> np.ndarray:
    """One value per distinct input. Out of bag, tied rows are scored by different fits, and some rows by none."""
    known = np.isfinite(values)
    counts = np.bincount(place, known)
    return np.bincount(place, np.where(known, values, 0)) / np.where(counts > 0, counts, np.nan)
