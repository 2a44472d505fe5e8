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
from jaxsl.report.table import describe, key_text, show

_STYLES = {
    "error": {"color": "black", "linewidth": 2.0},
    "bias²": {"color": BLUE},
    "bias² + noise": {"color": BLUE},
    "variance": {"color": ORANGE},
    "noise": {"color": "grey", "linestyle": ":"},
    "training error": {"color": GREEN, "linestyle": "--"},
}


_DASHES = "-", "--", ":", "-.", (0, (3, 1, 1, 1, 1, 1)), (0, (6, 3))


class GridPlot(NamedTuple):
    """Arrays with one axis per entry of `axes`. The first series is the one that the marks sit on."""

    title: str
    quantity: str
    axes: Mapping[Any, Sequence[Any]]
    """By key, or by a tuple of linked keys."""
    series: Mapping[str, tuple[np.ndarray, np.ndarray]]
    """Values and standard errors, by name."""
    best: np.ndarray
    unreliable: np.ndarray
    levels: Mapping[str, float] | None = None
    """If given, the series are unlike quantities, and get a panel each. It marks the value that each should have."""

    def draw(self, path: Target = None, x: Any = None, hue: Any = None, ax: Any = None) -> Any:
        """A heat map for two numeric keys. Otherwise curves along `x`, by `hue`, with a panel per other setting."""
        along, by = (self._axis_of(name, key) for name, key in (("x", x), ("hue", hue)))
        if by is not None and by == along:
            raise ValueError(f"x and hue must be different axes of the grid, got {x!r} and {hue!r}.")
        plot = self._without_single_values(keep=(along, by))
        numeric = [name for name, values in plot.axes.items() if is_numeric(_along(name, values, None)[1])]
        is_plane = len(numeric) == len(plot.axes) == 2 and all(isinstance(name, str) for name in numeric)
        if is_plane and x is hue is ax is self.levels is None:
            return finish(_heat_maps(plot), path)
        free = [name for name in numeric if name != by] or [name for name in plot.axes if name != by]
        return finish(_curves(plot, along or max(free, key=lambda name: len(plot.axes[name])), x, by, ax), path)

    def _axis_of(self, argument: str, key: Any) -> Any:
        found = [name for name in self.axes if key == name or (isinstance(name, tuple) and key in name)]
        if key is not None and not found:
            raise ValueError(f"{argument} must be one of the grid's keys {list(self.axes)}, got {key!r}.")
        return found[0] if found else None

    def _without_single_values(self, keep: tuple[Any, Any]) -> "GridPlot":
        axes = {name: values for name, values in self.axes.items() if len(values) > 1 or name in keep}
        if set(axes) <= {keep[1]}:  # nothing is left to run along
            axes |= {"": [_describe({name: values[0] for name, values in self.axes.items() if name not in axes})]}
        shape = [len(values) for values in axes.values()]
        series = {name: (v.reshape(shape), s.reshape(shape)) for name, (v, s) in self.series.items()}
        return self._replace(
            axes=axes, series=series, best=self.best.reshape(shape), unreliable=self.unreliable.reshape(shape)
        )


def _along(name: Any, values: Sequence[Any], key: Any) -> tuple[str, Sequence[Any]]:
    """An axis's label and positions. Linked keys are placed by `key`, or else by the first that is numeric."""
    if isinstance(name, str):
        return name, values
    columns = dict(zip(name, zip(*values, strict=True), strict=True))
    usable = (one for one, column in columns.items() if is_numeric(column) and len(set(column)) == len(column))
    key = key if key in columns else next(usable, None)
    if key is None:
        return ", ".join(name), [", ".join(map(show, row)) for row in values]
    return f"{key} (with {' and '.join(one for one in name if one != key)})", columns[key]


def _describe(setting: Mapping[Any, Any]) -> str:
    pairs = (
        zip(name, value, strict=True) if isinstance(name, tuple) else [(name, value)] for name, value in setting.items()
    )
    return describe(dict(itertools.chain(*pairs)))


def _curves(plot: GridPlot, along: Any, key: Any, hue: Any, ax: Any) -> Any:
    others = {name: values for name, values in plot.axes.items() if name not in (along, hue)}
    apart = (plot.levels is not None and ax is None) or len(plot.series) == 1  # then the y axis names the term
    plots = (
        [plot._replace(series={name: pair}, quantity=name) for name, pair in plot.series.items()] if apart else [plot]
    )
    cuts = list(itertools.product(itertools.product(*(range(len(values)) for values in others.values())), plots))
    if ax is not None and others:
        raise ValueError(
            f"This plot has a panel for each {' and '.join(map(key_text, others))}, so it cannot be drawn on one ax. "
            "Use that key as x or hue, leave ax out, or plot some rows of to_frame(long=True)."
        )
    size = (7.6, 4.6) if len(cuts) == 1 else (6.0, 4.4)
    per_row = len(plots) if others and 1 < len(plots) <= 4 else columns_for(len(cuts))  # a row for each setting
    figure, axes = panels(len(cuts), size=size, ax=ax, per_row=per_row, sharey=len(plots) == 1)
    for panel, (places, own) in zip(axes, cuts, strict=True):
        fixed = dict(zip(others, places, strict=True))
        _panel(panel, own, _along(along, plot.axes[along], key), hue, fixed)
        setting = _describe({name: others[name][i] for name, i in fixed.items()})
        panel.set_title(plain(setting or plot.title * (len(cuts) == 1)), fontsize=10)
        if panel is axes[0] or len(plots) > 1:
            panel.set_ylabel(plain(f"{own.quantity} (± 2 standard errors)"))
    for panel, above in zip(axes[len(plots) :] if len(plots) > 1 else [], itertools.cycle(axes[: len(plots)])):
        panel.sharey(above)  # one term has one scale
        above.autoscale(axis="y")
    if len(cuts) > 1:
        figure.suptitle(plain(plot.title), fontsize=11)
    entries = {
        label: handle for panel in axes for handle, label in zip(*panel.get_legend_handles_labels(), strict=True)
    }
    if entries:
        beside = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if ax is None else {}
        axes[per_row - 1].legend(entries.values(), entries, frameon=False, fontsize=9, **beside)
    return figure


def _panel(panel: Any, plot: GridPlot, along: tuple[str, Sequence[Any]], hue: Any, fixed: Mapping[Any, int]) -> None:
    x, joined = x_positions(panel, *along), is_numeric(along[1])
    low, high, logarithmic = _limits(plot) if plot.levels is None else (None, None, False)
    panel.set_yscale("log" if logarithmic else "linear")
    shades = range(len(plot.axes[hue]) if hue is not None else 1)
    lines, order = list(itertools.product(shades, enumerate(plot.series.items()))), np.argsort(x)
    for place, (shade, (i, (name, (values, stderr)))) in enumerate(lines):
        cut = tuple(shade if axis == hue else fixed.get(axis, slice(None)) for axis in plot.axes)
        # An unreliable cell's standard error means little, and its band would flood the panel.
        y, reach = _finite(values[cut]), 2 * _finite(np.where(plot.unreliable, np.nan, stderr)[cut])
        style, label = (
            _STYLES.get(name, {"color": CYCLE[i % len(CYCLE)]}),
            name if len(plot.series) > 1 or plot.quantity != name else None,
        )
        if hue is not None:
            style = {"color": _shade(shade, len(shades)), "linestyle": _DASHES[i % len(_DASHES)]}
            label = _describe({hue: plot.axes[hue][shade]}) + f": {name}" * (len(plot.series) > 1)
        label, at = label and plain(label), x if joined else x - 0.4 + (place + 0.5) * 0.8 / len(lines)
        if joined:
            panel.plot(x[order], y[order], marker="o" if len(x) <= 40 else "", markersize=3, label=label, **style)
            panel.fill_between(x[order], (y - reach)[order], (y + reach)[order], color=style["color"], alpha=0.2, lw=0)
        elif plot.levels is not None:
            panel.errorbar(at, y, reach, fmt="o", markersize=4, color=style["color"], label=label)
        else:
            fade = 1 - i / len(plot.series) if hue is not None else 1
            panel.bar(at, y, 0.8 / len(lines), yerr=reach, color=style["color"], alpha=fade, ecolor="grey", label=label)
        if i == 0:
            _mark(panel, at, np.minimum(values[cut], high or np.inf), plot.best[cut], plot.unreliable[cut])
    if not any(np.isfinite(line.get_ydata()).any() for line in panel.lines) and not panel.patches:
        panel.update_datalim(np.column_stack([x, np.zeros(len(x))]), updatey=False)
        panel.text(0.5, 0.7, "not defined", color="grey", ha="center", transform=panel.transAxes)
    for name in set(plot.series) & set(plot.levels or {}):
        panel.axhline((plot.levels or {})[name], color="grey", linestyle=":", linewidth=1)
    if low is not None:
        panel.set_ylim(low, high)


def _shade(number: int, count: int) -> Any:
    from matplotlib import colormaps

    return CYCLE[number] if count <= len(CYCLE) else colormaps["viridis"](0.95 * number / (count - 1))


def _limits(plot: GridPlot) -> tuple[Any, Any, bool]:
    """A range set by the reliable cells, on a log scale if the terms differ by orders of magnitude."""
    trusted = ~plot.unreliable if not plot.unreliable.all() else np.ones_like(plot.unreliable)
    values = np.array([_finite(values) for values, _ in plot.series.values()])
    shown = values[:, trusted][np.isfinite(values[:, trusted])]
    if not (shown > 0).any():
        return min(shown.min(initial=0), 0), 1, False
    first = values[0][values[0] > 0]
    best, top = (first.min() if len(first) else shown.max()), shown.max()
    if top < 4 * best and len(plot.series) == 1 and shown.min() > 0:
        return None, None, False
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
