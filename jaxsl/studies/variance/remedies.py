"""Which of the usual remedies for bias or variance a study's own cells allow.

The usual remedies can fail. Near the interpolation threshold, for one, more rows or fewer coefficients raise the
variance. So where the grid tried a remedy, the result decides whether it is advised.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from jaxsl.plan.grid import Axis
from jaxsl.registry import Effect, all_learners

Remedy = Literal["rows", "simplicity", "penalty"]

SETTINGS = {"n_train": Effect("rows", +1), "n_features": Effect("simplicity", -1), **all_learners().effects}
"""By grid key."""
_PENALTIES = [key for key, effect in SETTINGS.items() if effect.remedy == "penalty"]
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
    marked = np.zeros([len(axis.values) for axis in axes], dtype=bool)
    for index in np.ndindex(marked.shape):
        setting = {key: value for axis, i in zip(axes, index, strict=True) for key, value in axis.setting(i).items()}
        cell = {key.rpartition(".")[2]: value for key, value in setting.items()}
        model = f"model.{cell['model']}" if "model" in cell else "model"
        model += ".model" * (settings.get(model) == "Pipeline")
        values = [cell.get(key, settings[path]) for key in _PENALTIES if (path := f"{model}.{key}") in settings]
        values += [cell["l1"]] if "l1" in cell and f"{model}.intercept" in settings else []  # at 0, it is not written
        marked[index] = any(str(value) not in ("0", "0.0", "None") for value in values)
    return marked


def takes_no_penalty(settings: Mapping[str, str]) -> bool:
    """Whether a model is known to take no penalty, and none beside it has one."""
    has_one = any(path.rpartition(".")[2] in _PENALTIES for path in settings)
    return not has_one and any(name in settings.values() for name in all_learners().unpenalised)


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
        effect = SETTINGS.get(key)
        values = [effect.none_means if effect and value is None else value for value in axis.values]
        if effect and all(isinstance(value, int | float) for value in values):
            remedy, sign, _ = effect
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
