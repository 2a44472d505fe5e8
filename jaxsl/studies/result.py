"""What the results of all studies over a grid share."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxsl.engine.record import Record
from jaxsl.engine.tallies import aligned
from jaxsl.files import storage
from jaxsl.plan.grid import Axis
from jaxsl.plan.provenance import from_settings
from jaxsl.report.canvas import Target
from jaxsl.report.curves import GridPlot
from jaxsl.report.table import Tabular, describe, estimates, show, strict_json, written

Series = dict[str, tuple[np.ndarray, np.ndarray]]
"""Values and their standard errors, by the name of the term."""
HEADINGS = {
    "bias2": "bias²",
    "bias2_plus_noise": "bias² + noise",
    "train_error": "training error",
    "member_variance": "one member's variance",
}


class GridResult(Tabular):
    """Arrays have one axis per entry of `axes`, in order, and are 0-d without a grid."""

    _record: Record

    def __init__(self, axes: Sequence[Axis]) -> None:
        self._axes = list(axes)

    @property
    def axes(self) -> dict[Any, list[Any]]:
        """The values along each axis of the result arrays."""
        return {axis.name: axis.values for axis in self._axes}

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(axis.values) for axis in self._axes)

    @property
    def fitted_by(self) -> dict[str, int]:
        """How many training sets each fitter fitted, summed over groups of cells. `plain` is the model's `train`."""
        return dict(self._record.fitted_by)

    @property
    def provenance(self) -> dict[str, Any]:
        """The `model`, `source`, `grid` and `seed` that this was computed from, and the libraries' `versions`."""
        record = self._record
        texts = {name: from_settings(record.identity.settings, name) for name in ("model", "source")}
        facts = {"grid": strict_json(self._labels()), "seed": record.seed, "replicates": record.replicates}
        facts |= {
            name: record.settings[name] for name in ("loss", "dtype", "integrate_noise") if name in record.settings
        }
        return texts | record.provenance | facts | {"versions": dict(record.identity.versions)}

    def save(self, path: storage.FilePath) -> None:
        """Write one `.npz` file, with no pickle, that `jaxsl.load` opens and that a longer run can resume from."""
        storage.write(path, self._record.with_streams())

    def to_frame(self, *, long: bool = False) -> Any:
        """A pandas frame with a row per cell; or if `long`, per cell and term: the keys, `term`, `value`, `stderr`."""
        if not long:
            return self._wide_frame()
        import pandas as pd

        series = self._series()
        values, stderr = (np.stack([np.ravel(pair[i]) for pair in series.values()], axis=1) for i in (0, 1))
        keys = {name: [value for value in column for _ in series] for name, column in self._row_columns().items()}
        results = {"term": list(series) * len(values), "value": values.ravel(), "stderr": stderr.ravel()}
        return pd.DataFrame(beside(keys, results))

    def to_latex(self, path: Target = None, *, terms: Any = None, booktabs: bool = False) -> str:
        """The table as a LaTeX `tabular`, after its title and notes as comments. Names stay text, whatever they hold.

        Args:
            path: Also write it to this file.
            terms: Only these columns, named as in `to_frame(long=True)`.
            booktabs: Draw the rules of that package. Otherwise no package is needed.
        """
        table = self.table()
        if terms is not None:
            keys = {name: list(map(show, values)) for name, values in self._row_columns().items()}
            columns = {HEADINGS.get(name, name): estimates(*pair) for name, pair in self._chosen(terms).items()}
            flagged = np.broadcast_to(
                aligned(self._unreliable(), first := next(iter(self._series().values()))[0]), first.shape
            )
            table = table._replace(
                notes=[note for note in table.notes if not note.startswith("test ±")],
                columns=beside(keys, columns | {"": ["unreliable" * int(bad) for bad in flagged.flat]}),
            )
        return written(table.latex(booktabs), path)

    def plot(self, path: Target = None, *, terms: Any = None, x: Any = None, hue: Any = None, ax: Any = None) -> Any:
        """Draw the terms over the grid, with bands of two standard errors, and return the matplotlib figure.

        Two numeric keys give heat maps, unless `x`, `hue` or `ax` is given. Any key that is left gets panels.

        Args:
            path: Also save the figure to this file.
            terms: The name of a term, or a list of them, as in `to_frame(long=True)`.
            x: Draw curves along this key.
            hue: Give each value of this key a colour.
            ax: Draw on these axes.
        """
        series = {HEADINGS.get(name, name): pair for name, pair in self._chosen(terms).items()}
        return self._grid_plot(series).draw(path, x, hue, ax)

    def _series(self) -> Series:
        """Every term that is known."""
        raise NotImplementedError

    def _usual_terms(self) -> list[str]:
        """Those that a plot shows unless others are asked for."""
        return list(self._series())

    def _wide_frame(self) -> Any:
        raise NotImplementedError

    def _grid_plot(self, series: Series) -> GridPlot:
        raise NotImplementedError

    def _unreliable(self) -> np.ndarray:
        return getattr(self, "unreliable", np.zeros(self.shape, dtype=bool))

    def _chosen(self, terms: Any) -> Series:
        series, chosen = self._series(), {}
        for term in self._usual_terms() if terms is None else [terms] if isinstance(terms, str) else terms:
            found = {name: pair for name, pair in series.items() if term == name or name.startswith(f"{term}[")}
            if not found:
                raise ValueError(f"terms must be among {', '.join(series)}; got {term!r}.")
            chosen |= found
        if not chosen:
            raise ValueError(f"terms must name at least one of {', '.join(series)}.")
        return chosen

    def _labels(self) -> dict[Any, list[Any]]:
        return {axis.name: axis.labelled().values for axis in self._axes}

    def _labelled_axes(self) -> list[Axis]:
        """The axes as a saved result has them, so that what is said of them is the same after loading."""
        return [axis.labelled() for axis in self._axes]

    def _cell_columns(self) -> dict[str, list[Any]]:
        """Each key's value for every cell, in flat order."""
        places = np.indices(self.shape).reshape(len(self.shape), int(np.prod(self.shape)))
        return {
            key: [values[i] for i in row]
            for axis, row in zip(self._axes, places, strict=True)
            for key, values in axis.labelled().by_key().items()
        }

    def _row_columns(self) -> dict[str, list[Any]]:
        """What names each entry of a term, in flat order."""
        return self._cell_columns()

    def _with_cells(self, columns: dict[str, list[str]]) -> dict[str, list[str]]:
        """A table's columns, after those that name the cells."""
        return beside({name: list(map(show, values)) for name, values in self._row_columns().items()}, columns)

    def _setting(self, index: Sequence[int], labelled: bool = False) -> dict[str, Any]:
        cell = [axis._replace(values=[axis.values[i]]) for axis, i in zip(self._axes, index, strict=True)]
        return {
            key: value for axis in cell for key, value in (axis.labelled() if labelled else axis).setting(0).items()
        }

    def _choices(self, cells: Sequence[tuple[int, ...]], labelled: bool = False) -> Any:
        """The chosen setting, or a list with one for each setting of the source if that varies."""
        choices = [self._setting(cell, labelled) for cell in cells]
        return choices if any(axis.varies_source for axis in self._axes) else next(iter(choices), None)

    def _describe(self, index: Sequence[int]) -> str:
        return describe(self._setting(index, labelled=True))

    def _frame(self, columns: Mapping[str, Any]) -> Any:
        import pandas as pd

        values = {name: np.ravel(v) for name, v in columns.items() if v is not None}
        return pd.DataFrame(beside(self._row_columns(), values))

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
