"""Which of the usual remedies for bias or variance a study's own cells allow.

The usual remedies can fail. Near the interpolation threshold, for one, more rows or fewer coefficients raise the
variance. So where the grid tried a remedy, the result decides whether it is advised.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from jaxsl.plan.grid import Axis

Remedy = Literal["rows", "simplicity", "penalty"]

SETTINGS: dict[str, tuple[Remedy, int]] = {
    "n_train": ("rows", +1),
    "l2": ("penalty", +1),
    "l1": ("penalty", +1),
    "shrinkage": ("penalty", +1),
    "smoothing": ("penalty", +1),
    "degree": ("simplicity", -1),
    "count": ("simplicity", -1),
    "hidden": ("simplicity", -1),
    "n_features": ("simplicity", -1),
    "k": ("simplicity", +1),
    "size": ("simplicity", -1),
    "width": ("simplicity", +1),
    "max_depth": ("simplicity", -1),
    "min_leaf": ("simplicity", +1),
    "max_features": ("simplicity", -1),
}
"""By grid key: the remedy for variance that it sets, and whether a larger value gives more of it (+1) or less (-1)."""

_NO_LIMIT = {"max_depth": np.inf, "max_features": np.inf, "min_leaf": 0}
"""The number that `None` stands for."""

_NOT_REMEDIES = {"noise_sd", "signal", "snr", "correlation", "n_test", "members"}
"""Keys that are known to change neither how simple the model is, nor the number of rows."""


class Evidence(NamedTuple):
    """What a study's table shows of one term, with an axis for each of `axes`."""

    axes: Sequence[Axis]
    values: np.ndarray
    stderr: np.ndarray
    error: np.ndarray


def penalised(axes: Sequence[Axis], settings: Mapping[str, str]) -> np.ndarray:
    """Mark the cells whose model is known to have a penalty above 0.

    `settings` is the text of the models' fields by dotted path, which every saved study holds.
    """
    penalties = [key for key, (remedy, _) in SETTINGS.items() if remedy == "penalty"]
    marked = np.zeros([len(axis.values) for axis in axes], dtype=bool)
    for index in np.ndindex(marked.shape):
        setting = {key: value for axis, i in zip(axes, index, strict=True) for key, value in axis.setting(i).items()}
        cell = {key.rpartition(".")[2]: value for key, value in setting.items()}
        model = f"model.{cell['model']}" if "model" in cell else "model"
        model += ".model" * (settings.get(model) == "Pipeline")
        values = [cell.get(key, settings[path]) for key in penalties if (path := f"{model}.{key}") in settings]
        values += [cell["l1"]] if "l1" in cell and f"{model}.intercept" in settings else []  # at 0, it is not written
        marked[index] = any(str(value) not in ("0", "0.0", "None") for value in values)
    return marked


def takes_no_penalty(settings: Mapping[str, str]) -> bool:
    """Whether the models are neighbours, subsets or trees, with none beside them that has a penalty."""
    has_one = any(SETTINGS.get(path.rpartition(".")[2], ("",))[0] == "penalty" for path in settings)
    return not has_one and not {"NearestNeighbors", "BestSubset", "Tree"}.isdisjoint(settings.values())


def allowed(remedies: Sequence[Remedy], evidence: Evidence, cells: np.ndarray, more: bool = True) -> list[Remedy]:
    """Return those of `remedies` that the table does not speak against, at any cell that the mask `cells` marks.

    With `more=False` they are applied in reverse, as for bias: less simplicity, and less penalty.
    """
    tried: set[Remedy] = set()
    failed: set[Remedy] = set()
    in_doubt: set[Remedy] = set()
    for position, axis in enumerate(evidence.axes):
        if not isinstance(axis.name, str):  # linked keys move together, so the table cannot tell their effects apart
            in_doubt.update(("rows", "simplicity", "penalty") if len(axis.values) > 1 else ())
            continue
        key = axis.name.rpartition(".")[2]
        if len(axis.values) == 1 or key in _NOT_REMEDIES:
            continue
        values = [_NO_LIMIT.get(key) if value is None else value for value in axis.values]
        if key in SETTINGS and all(isinstance(value, int | float) for value in values):
            remedy, sign = SETTINGS[key]
            tried.add(remedy)
            order = np.argsort(np.array(values, dtype=float) * (sign if more else -sign))
            if _fails(evidence, cells, position, order):
                failed.add(remedy)
        else:
            # This axis may well be a remedy under another name, and nothing says which way it runs.
            in_doubt.update(("rows",) if axis.varies_source else ("simplicity", "penalty"))
    if "penalty" in failed:  # a penalty is one way to make a model simpler
        in_doubt.add("simplicity")
    return [remedy for remedy in remedies if remedy not in failed | (in_doubt - tried)]


def _fails(evidence: Evidence, cells: np.ndarray, axis: int, order: np.ndarray) -> bool:
    """Whether moving along `axis`, in `order`, fails to lower the term, and with it the error, from any of `cells`."""
    lines = (
        np.moveaxis(array, axis, -1)[..., order].reshape(-1, len(order))
        for array in (evidence.values, evidence.stderr, evidence.error, cells)
    )
    for values, stderr, error, marked in zip(*lines, strict=True):
        # A model that lacks the key is repeated along its axis, which shows nothing. Nor does a cell with no value.
        shown = ~np.isnan(values) & np.append(True, error[1:] != error[:-1])
        values, stderr, error, places = values[shown], stderr[shown], error[shown], np.flatnonzero(marked[shown])
        if len(values) < 2:
            continue
        for i in np.minimum(places, len(values) - 2):  # the last cell is judged by the step that led to it
            rises = values[i + 1] > values[i] + 2 * np.hypot(stderr[i], stderr[i + 1])
            helps = (values[i + 1 :] < values[i]) & (error[i + 1 :] < error[i])
            if rises or not helps.any():
                return True
    return False
