"""What the results of all studies over a grid share."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxsl.engine.record import Record
from jaxsl.files import storage
from jaxsl.report.table import Tabular, describe, show
from jaxsl.studies.shared.grid import Axis, label


class GridResult(Tabular):
    """Arrays have one axis per entry of `axes`, in order, and are 0-d without a grid."""

    _record: Record

    def __init__(self, axes: Sequence[Axis]) -> None:
        self._axes = list(axes)

    @property
    def axes(self) -> dict[str, list[Any]]:
        """The values along each axis of the result arrays."""
        return {axis.name: axis.values for axis in self._axes}

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(axis.values) for axis in self._axes)

    @property
    def fitted_by(self) -> dict[str, int]:
        """How many training sets each fitter fitted, summed over groups of cells. `plain` is the model's `train`."""
        return dict(self._record.fitted_by)

    def save(self, path: storage.FilePath) -> None:
        """Write one `.npz` file, with no pickle, that `jaxsl.load` opens and that a longer run can resume from."""
        storage.write(path, self._record.with_streams())

    def _labels(self) -> dict[str, list[Any]]:
        return {axis.name: [label(value) for value in axis.values] for axis in self._axes}

    def _labelled_axes(self) -> list[Axis]:
        """The axes as a saved result has them, so that what is said of them is the same after loading."""
        return [axis._replace(values=[label(value) for value in axis.values]) for axis in self._axes]

    def _cell_columns(self) -> dict[str, list[Any]]:
        """Each axis's value for every cell, in flat order."""
        places = np.indices(self.shape).reshape(len(self.shape), int(np.prod(self.shape)))
        return {
            name: [values[i] for i in row] for (name, values), row in zip(self._labels().items(), places, strict=True)
        }

    def _with_cells(self, columns: dict[str, list[str]]) -> dict[str, list[str]]:
        """A table's columns, after those that name the cells."""
        return beside({name: list(map(show, values)) for name, values in self._cell_columns().items()}, columns)

    def _setting(self, index: Sequence[int], labelled: bool = False) -> dict[str, Any]:
        axes = self._labels() if labelled else self.axes
        return {name: values[i] for (name, values), i in zip(axes.items(), index, strict=True)}

    def _choices(self, cells: Sequence[tuple[int, ...]], labelled: bool = False) -> Any:
        """The chosen setting, or a list with one for each setting of the source if that varies."""
        choices = [self._setting(cell, labelled) for cell in cells]
        return choices if any(axis.varies_source for axis in self._axes) else next(iter(choices), None)

    def _describe(self, index: Sequence[int]) -> str:
        return describe(self._setting(index, labelled=True))

    def _frame(self, columns: Mapping[str, Any]) -> Any:
        import pandas as pd

        values = {name: np.ravel(v) for name, v in columns.items() if v is not None}
        return pd.DataFrame(beside(self._cell_columns(), values))

    def _mask(self, cells: Sequence[tuple[int, ...]]) -> np.ndarray:
        mask = np.zeros(self.shape, dtype=bool)
        for cell in cells:
            mask[cell] = True
        return mask

    def _marked(self, cells: list[tuple[int, ...]]) -> np.ndarray:
        """The mask of chosen cells for a table or plot. Only models are chosen among, so one alone gets no mark."""
        had_choice = any(len(axis.values) > 1 and not axis.varies_source for axis in self._axes)
        return self._mask(cells if had_choice else [])


def beside(cells: Mapping[str, Any], results: dict[str, Any]) -> dict[str, Any]:
    """The grid's columns and then the results'. A key that is named like a result becomes `grid.<key>`."""
    return {f"grid.{name}" if name in results else name: values for name, values in cells.items()} | results


def pad_and_stack(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Sources with fewer test points or classes than others are padded with NaN."""
    shape = np.max([part.shape for part in parts], axis=0)
    gaps = [[(0, missing) for missing in shape - part.shape] for part in parts]
    return np.stack(
        [
            np.pad(part, gap, constant_values=np.nan) if np.any(gap) else part
            for part, gap in zip(parts, gaps, strict=True)
        ]
    )
