"""Plots of estimates over a grid: curves with error bands, and heat maps."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxsl.report.canvas import (
    BLUE,
    CYCLE,
    GREEN,
    ORANGE,
    RED,
    Target,
    columns_for,
    finish,
    is_numeric,
    panels,
    plain,
    x_positions,
)
from jaxsl.report.table import describe

_STYLES = {
    "error": {"color": "black", "linewidth": 2.0},
    "bias²": {"color": BLUE},
    "bias² + noise": {"color": BLUE},
    "variance": {"color": ORANGE},
    "noise": {"color": "grey", "linestyle": ":"},
    "training error": {"color": GREEN, "linestyle": "--"},
}


class GridPlot(NamedTuple):
    """Arrays with one axis per entry of `axes`. The first series is the one that the marks sit on."""

    title: str
    quantity: str
    axes: Mapping[str, Sequence[Any]]
    series: Mapping[str, tuple[np.ndarray, np.ndarray]]
    """Values and standard errors, by name."""
    best: np.ndarray
    unreliable: np.ndarray

    def draw(self, path: Target = None, x: str | None = None, ax: Any = None) -> Any:
        """A heat map for two numeric keys. Otherwise curves along `x`, with a panel for each other setting."""
        plot = self._without_single_values(keep=x)
        numeric = [name for name, values in plot.axes.items() if is_numeric(values)]
        if x is not None and x not in plot.axes:
            raise ValueError(f"x must be one of the grid's keys {list(self.axes)}, got {x!r}.")
        if x is None and ax is None and len(numeric) == len(plot.axes) == 2:
            return finish(_heat_maps(plot), path)
        return finish(_curves(plot, x or max(numeric or plot.axes, key=lambda name: len(plot.axes[name])), ax), path)

    def _without_single_values(self, keep: str | None) -> "GridPlot":
        axes = {name: values for name, values in self.axes.items() if len(values) > 1 or name == keep}
        axes = axes or {"": [describe({name: values[0] for name, values in self.axes.items()})]}
        shape = [len(values) for values in axes.values()]
        series = {name: (v.reshape(shape), s.reshape(shape)) for name, (v, s) in self.series.items()}
        return self._replace(
            axes=axes, series=series, best=self.best.reshape(shape), unreliable=self.unreliable.reshape(shape)
        )


def _curves(plot: GridPlot, along: str, ax: Any) -> Any:
    choices = [[slice(None)] if name == along else range(len(values)) for name, values in plot.axes.items()]
    cuts = list(itertools.product(*choices))
    figure, axes = panels(len(cuts), size=(7.6, 4.6) if len(cuts) == 1 else (6.0, 4.4), ax=ax, sharey=True)
    joined = is_numeric(plot.axes[along])
    low, high, logarithmic = _limits(plot)
    for panel, cut in zip(axes, cuts, strict=True):
        x = x_positions(panel, along, plot.axes[along])
        order = np.argsort(x)
        panel.set_yscale("log" if logarithmic else "linear")
        for i, (name, (values, stderr)) in enumerate(plot.series.items()):
            # An unreliable cell's standard error means little, and its band would flood the panel.
            y, reach = _finite(values[cut][order]), 2 * _finite(np.where(plot.unreliable, np.nan, stderr)[cut][order])
            style = _STYLES.get(name, {"color": CYCLE[i % len(CYCLE)]})
            if joined:
                panel.plot(x[order], y, marker="o" if len(x) <= 40 else "", markersize=3, label=plain(name), **style)
                panel.fill_between(x[order], y - reach, y + reach, color=style["color"], alpha=0.2, linewidth=0)
            else:
                width = 0.8 / len(plot.series)
                panel.bar(
                    x - 0.4 + (i + 0.5) * width,
                    y,
                    width,
                    yerr=reach,
                    color=style["color"],
                    ecolor="grey",
                    label=plain(name),
                )
        first = np.minimum(next(iter(plot.series.values()))[0][cut], high)
        _mark(panel, x if joined else x - 0.4 + 0.4 / len(plot.series), first, plot.best[cut], plot.unreliable[cut])
        panel.set_ylim(low, high)
        setting = {name: values[i] for (name, values), i in zip(plot.axes.items(), cut, strict=True) if name != along}
        panel.set_title(plain(describe(setting) or plot.title), fontsize=10)
        if panel is axes[0]:
            panel.set_ylabel(plain(f"{plot.quantity} (± 2 standard errors)"))
    if len(cuts) > 1:
        figure.suptitle(plain(plot.title), fontsize=11)
    entries = {
        label: handle for panel in axes for handle, label in zip(*panel.get_legend_handles_labels(), strict=True)
    }
    axes[columns_for(len(axes)) - 1].legend(
        entries.values(), entries, frameon=False, fontsize=9, loc="upper left", bbox_to_anchor=(1, 1)
    )
    return figure


def _limits(plot: GridPlot) -> tuple[float, float, bool]:
    """A range set by the reliable cells, on a log scale if the terms differ by orders of magnitude."""
    trusted = ~plot.unreliable if not plot.unreliable.all() else np.ones_like(plot.unreliable)
    values = np.array([_finite(values) for values, _ in plot.series.values()])
    shown = values[:, trusted][np.isfinite(values[:, trusted])]
    if not (shown > 0).any():
        return min(shown.min(initial=0), 0), 1, False
    first = values[0][values[0] > 0]
    best, top = (first.min() if len(first) else shown.max()), shown.max()
    if top < 4 * best or any(_is_negative(plot, name) for name in plot.series):
        return min(1.2 * shown.min(), 0), min(1.08 * np.nanmax(values), 3 * top), False
    return max(shown[shown > 0].min() / 2, best / 1e3), min(2 * np.nanmax(values), 100 * top), True


def _is_negative(plot: GridPlot, name: str) -> bool:
    """Whether a term is really below 0 somewhere, which a log scale would hide."""
    values, stderr = plot.series[name]
    return bool(((values < -3 * stderr) & ~plot.unreliable).any())


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, np.nan)


def _mark(ax: Any, x: np.ndarray, y: np.ndarray, best: np.ndarray, unreliable: np.ndarray) -> None:
    if best.any():
        ax.plot(x[best], y[best], "*", color=RED, markersize=15, markeredgecolor="white", label="best", zorder=5)
    if unreliable.any():
        ax.plot(x[unreliable], y[unreliable], "x", color=RED, markersize=7, label="unreliable", clip_on=False, zorder=5)


def _heat_maps(plot: GridPlot) -> Any:
    from matplotlib.colors import LogNorm, Normalize

    shown = [name for name in plot.series if name not in ("noise", "training error")] or list(plot.series)
    figure, axes = panels(len(shown), size=(5.8, 5.0))
    (row_name, rows), (column_name, columns) = plot.axes.items()
    for panel, name in zip(axes, shown, strict=True):
        values = _finite(plot.series[name][0])
        trusted = values[np.isfinite(values) & (~plot.unreliable | plot.unreliable.all())]
        low, high = (trusted.min(), trusted.max()) if len(trusted) else (0, 1)
        logarithmic = high > 0 and high > 8 * low and not _is_negative(plot, name)
        norm = LogNorm(max(low, high / 1e4), high) if logarithmic else Normalize(low, high)
        image = panel.imshow(np.maximum(values, norm.vmin or 0), norm=norm, origin="lower", aspect="auto")
        figure.colorbar(image, ax=panel)
        for axis, key, ticks in (panel.xaxis, column_name, columns), (panel.yaxis, row_name, rows):
            places = range(0, len(ticks), -(-len(ticks) // (6 if axis is panel.xaxis else 12)))
            axis.set_ticks(places, [plain(float(f"{ticks[i]:.3g}") if ticks[i] % 1 else ticks[i]) for i in places])
            axis.set_label_text(plain(key))
        panel.set_title(plain(name), fontsize=10)
    y, x = map(np.asarray, np.indices(plot.best.shape))
    _mark(axes[0], x, y, plot.best, plot.unreliable)
    if plot.best.any() or plot.unreliable.any():
        figure.legend(*axes[0].get_legend_handles_labels(), frameon=False, loc="outside lower left", ncols=2)
    figure.suptitle(plain(plot.title), fontsize=11)
    return figure
