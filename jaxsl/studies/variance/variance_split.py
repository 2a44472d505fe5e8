"""The result of splitting the variance by its source."""

from typing import Any

import jax
import numpy as np

from jaxsl.engine.record import Record
from jaxsl.plan.grid import Axis
from jaxsl.report.curves import GridPlot
from jaxsl.report.table import Table, estimates, strict_json
from jaxsl.studies.result import GridResult, Series
from jaxsl.studies.statuses import MOST_LEFT_OUT, SEPARATED_NOTE, separated, status_counts, status_notes
from jaxsl.studies.uncertainty import total
from jaxsl.studies.variance.terms import heavy_tail_limit


class VarianceSplit(GridResult):
    """`variance = sum(terms.values())`, for each cell of the grid.

    Attributes:
        terms: By name: `inputs`, `noise` and `learner`, and their interactions such as `inputs:noise`. On real data,
            `rows`, `learner` and `rows:learner`. Each is unbiased, so one near zero may come out below it.
        variance: Their sum, which estimates the `variance` of `bias_variance`.
        stderr: The standard error of each term, and of `variance`, by name.
        counts: The number of fits by status.
        used: The number of replicates with no fit left out.
        unreliable: True where many replicates were left out, the variance is heavy-tailed, or separated fits enter.
    """

    @np.errstate(all="ignore")
    def __init__(self, record: Record, axes: list[Axis] | None = None) -> None:
        super().__init__(axes or [Axis(*axis) for axis in record.settings["axes"]])
        self._record, self.replicates, self.seed = record, record.replicates, record.seed
        index = record.arrays["source_index"], record.arrays["model_index"]
        whole = jax.tree.map(lambda *cases: np.asarray(np.stack(cases)[index]), *map(total, record.tallies))
        n, mean, squares = whole["terms"]
        mean, stderr = np.where(n > 0, mean, np.nan), np.sqrt(squares / (n - 1) / n)
        names = record.settings["terms"]
        self.terms, self.variance = {name: mean[..., i] for i, name in enumerate(names)}, mean[..., -1]
        self.stderr = {name: stderr[..., i] for i, name in enumerate([*names, "variance"])}
        self.counts, self.used = status_counts(np.rint(whole["status"].value).astype(int)), n[..., 0].astype(int)
        self._left_out = self.used < (1 - MOST_LEFT_OUT) * self.replicates
        self._heavy = whole["worst"].score / self.used > heavy_tail_limit(self.used) * self.variance
        self._separated = separated(self.counts, record.settings["loss"], record.settings["exclude"])
        self.unreliable = np.asarray(self._left_out | self._heavy | self._separated)

    def _series(self) -> Series:
        return {name: (v, self.stderr[name]) for name, v in ({"variance": self.variance} | self.terms).items()}

    def _title(self) -> str:
        return f"Variance by source, {self.replicates:,} replicates"

    @property
    def notes(self) -> list[str]:
        """What to know before trusting the numbers. The table ends with these."""
        notes = ["± is one standard error. The terms add up to the variance, and a:b is the interaction of a and b."]
        notes += [*self._record.notes(), *self._record.settings["source_notes"]]
        notes += status_notes(self.counts, self._record.settings["exclude"])
        if (self.used < self.replicates).any():
            notes.append("A fit that is left out takes the other fits of its replicate with it.")
        if self._left_out.any():
            notes.append(f"unreliable: over {MOST_LEFT_OUT:.0%} of a cell's replicates were left out.")
        if self._heavy.any():
            notes.append("unreliable: one replicate carries much of a cell's variance, which may be infinite.")
        if self._separated.any():
            notes.append(SEPARATED_NOTE)
        return notes

    def table(self) -> Table:
        columns = {name: estimates(*term) for name, term in self._series().items()}
        columns[""] = ["unreliable" * int(bad) for bad in self.unreliable.flat]
        return Table(self._title(), self._with_cells(columns), self.notes)

    def _wide_frame(self) -> Any:
        columns = {name: values for name, (values, _) in self._series().items()}
        columns |= {f"{name}_stderr": values for name, values in self.stderr.items()}
        return self._frame(columns | {"unreliable": self.unreliable, "used": self.used})

    def to_dict(self) -> dict[str, Any]:
        """The attributes as strict JSON."""
        names = "terms", "variance", "stderr", "counts", "used", "unreliable", "replicates", "seed", "notes"
        return strict_json({"axes": self._labels()} | {name: getattr(self, name) for name in names})

    def _grid_plot(self, series: Series) -> GridPlot:
        return GridPlot(self._title(), "variance", self._labels(), series, self._mask([]), self.unreliable)
