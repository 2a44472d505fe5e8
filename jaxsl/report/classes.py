"""Pictures of classifiers: decision regions for two inputs, and one curve per class for one."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxsl.report.canvas import CYCLE, Destination, finish, panels, plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MARKERS = "os^Dv"
_REJECTED = "0.6"


class Caption(NamedTuple):
    """The words of a picture: its title, and the names of the inputs and of the classes."""

    title: str
    inputs: Sequence[Any]
    classes: Sequence[Any]


def _colours(count: int) -> list[Any]:
    from matplotlib import colormaps

    return list(CYCLE[:count]) if count <= len(CYCLE) else list(colormaps["turbo"](np.linspace(0.05, 0.95, count)))


def plot_regions(
    axes: Sequence[np.ndarray],
    risks: np.ndarray,
    true_risks: np.ndarray | None,
    cases: tuple[np.ndarray, np.ndarray] | None,
    caption: Caption,
    path: Destination,
    ax: "Axes | None",
) -> "Figure":
    """Colour the plane by the action of least risk, and draw the boundaries between the regions.

    Args:
        axes: The values of the two inputs that make up the mesh.
        risks: With the axes `(second input, first input, actions)`. An action past the classes is to reject.
        true_risks: The same under the true probabilities, for the dashed Bayes boundary.
        cases: The inputs and class numbers of points to draw.
    """
    from matplotlib.colors import to_rgba_array
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    figure, (panel,) = panels(ax=ax)
    colours, chosen = _colours(len(caption.classes)), risks.argmin(axis=-1)
    fills = to_rgba_array([*colours, _REJECTED], alpha=0.25)
    extent = *axes[0][[0, -1]], *axes[1][[0, -1]]
    panel.imshow(fills[chosen], origin="lower", extent=extent, aspect="auto", interpolation="nearest")

    # The legend shows each class by its colour, or by its marker if there are points.
    keys: list[Any] = [Patch(color=fills[k], label=plain(label)) for k, label in enumerate(caption.classes)]
    if cases is not None:
        for k, colour in enumerate(colours):
            style = {"color": colour, "markersize": 3.5, "label": plain(caption.classes[k])}
            (keys[k],) = panel.plot(*cases[0][cases[1] == k].T, _MARKERS[k % len(_MARKERS)], **style)
    if (rejected := chosen == len(colours)).any():
        hatching = panel.contourf(*axes, rejected.astype(float), levels=[0.5, 1.5], colors="none", hatches=["///"])
        hatching.set_edgecolor(_REJECTED)
        keys.append(Patch(facecolor=fills[-1], edgecolor=_REJECTED, hatch="///", label="rejected"))
    boundaries: list[Any] = [(risks, "solid", "boundary"), (true_risks, "dashed", "Bayes boundary")]
    for values, line, label in boundaries:
        if values is not None and _draw_boundaries(panel, axes, values, line):
            keys.append(Line2D([], [], color="black", linewidth=1.2, linestyle=line, label=label))
    panel.set(xlabel=plain(caption.inputs[0]), ylabel=plain(caption.inputs[1]), xlim=extent[:2], ylim=extent[2:])
    panel.set_title(plain(caption.title), fontsize=10)
    panel.legend(handles=keys, frameon=False, fontsize=9, loc="upper left", bbox_to_anchor=(1, 1))
    return finish(figure, path)


def _draw_boundaries(panel: Any, axes: Sequence[np.ndarray], risks: np.ndarray, line: str) -> bool:
    """Draw the boundaries, and say whether there are any.

    Two dashed lines on top of each other would look solid, so each action draws only its border with later ones.
    """
    chosen = risks.argmin(axis=-1)
    actions = np.unique(chosen)
    for i, action in enumerate(actions[:-1]):
        lead = risks[..., actions[i + 1 :]].min(axis=-1) - risks[..., action]
        lead = np.ma.masked_where(chosen < action, lead)
        if lead.min() < 0 < lead.max():
            panel.contour(*axes, lead, levels=[0], colors="black", linewidths=1.2, linestyles=line)
    return len(actions) > 1


def plot_curves(
    x: np.ndarray,
    curves: np.ndarray,
    dashed: np.ndarray | None,
    names: tuple[str, str],
    caption: Caption,
    path: Destination,
    ax: "Axes | None",
) -> "Figure":
    """One column of `curves` per class, and `dashed` lines for comparison. `names` say what the two are."""
    figure, (panel,) = panels(ax=ax)
    for curve, colour, label in zip(curves.T, _colours(len(caption.classes)), caption.classes, strict=True):
        panel.plot(x, curve, color=colour, linewidth=2, label=plain(label))
    if dashed is not None:
        panel.plot(x, dashed, color="black", linewidth=1, linestyle="--")[0].set_label(names[1])
    panel.set(xlabel=plain(caption.inputs[0]), ylabel=names[0], xlim=x[[0, -1]])
    panel.set_title(plain(caption.title), fontsize=10)
    panel.legend(frameon=False, fontsize=9)
    return finish(figure, path)
