"""The result of a study of an estimator."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsl.base.status import Status
from jaxsl.engine.record import Record
from jaxsl.engine.tallies import Moments, take
from jaxsl.plan.grid import Axis
from jaxsl.report.canvas import Target
from jaxsl.report.curves import GridPlot
from jaxsl.report.table import Number, Table, estimates, numbers, strict_json
from jaxsl.studies.estimation.job import TALLIED
from jaxsl.studies.result import GridResult, Series, beside, pad_and_stack
from jaxsl.studies.statuses import MOST_LEFT_OUT, status_counts, status_notes
from jaxsl.studies.uncertainty import all_but_one, jackknife, total
from jaxsl.studies.variance.terms import heavy_tail_limit


class Performance(NamedTuple):
    """One array for each measure of an `EstimatorStudy`."""

    bias: Any
    variance: Any
    mse: Any
    model_se: Any
    coverage: Any
    selected: Any


class EstimatorStudy(GridResult):
    """How each coefficient behaves. Arrays have the grid's axes, and a last one over coefficients.

    That axis is NaN past the width of a narrower cell.

    Attributes:
        bias: The mean estimate less `truth`.
        variance: The sample variance of the estimates.
        mse: Their mean squared error.
        model_se: The root mean square of the standard errors that the fits report. Right ones give about the root of
            `variance`.
        coverage: The share of the intervals that hold `truth`. Fits that give no interval, such as separated ones,
            count neither here nor in `model_se`.
        selected: The share of the estimates that are not 0.
        stderr: The Monte Carlo standard errors of these six, by the same names.
        truth: The true values.
        coef_names: What each coefficient multiplies; or its position, if the cells differ in that.
        intervals: The number of fits that gave an interval.
        counts: The number of fits by status, for each cell.
        used: The number of fits that were not left out, for each cell.
        unreliable: True for a cell with many fits left out, with separated fits, or with heavy-tailed estimates.
    """

    @np.errstate(all="ignore")
    def __init__(self, record: Record, axes: list[Axis] | None = None) -> None:
        settings = record.settings
        super().__init__(axes or [Axis(*axis) for axis in settings["axes"]])
        self._record, self.replicates, self.seed = record, record.replicates, record.seed
        self.level, self.coef_names = settings["level"], tuple(settings["coefficients"])
        index = record.arrays["source_index"], record.arrays["model_index"]
        groups = jax.tree.map(lambda *by_source: np.stack(by_source, axis=1)[:, *index], *record.tallies)
        whole = total(groups)

        values, self.stderr = _performance(groups["coefficients"], whole["coefficients"])
        self.bias, self.variance, self.mse, self.model_se, self.coverage, self.selected = values
        width = len(self.coef_names)
        self._exists = np.arange(width) < np.array(settings["widths"])[index][..., None]
        truths = pad_and_stack([np.zeros(width), *map(np.array, settings["truth"])])[1:]
        self.truth = np.where(self._exists, truths[index[0]], np.nan)

        self.intervals = whole["coefficients"].n[..., TALLIED.index("covered")].astype(int)
        self.counts = status_counts(np.rint(whole["status"].value).astype(int))
        self.used = np.asarray(sum(n * (status not in settings["exclude"]) for status, n in self.counts.items()))
        self._left_out = self.used < (1 - MOST_LEFT_OUT) * self.replicates
        share = whole["worst"].score / self.used / np.nansum(self.mse, axis=-1)
        is_rounding = np.nansum(self.mse, axis=-1) <= 1e-24 * np.nansum(self.truth**2, axis=-1)
        self._heavy = (share > heavy_tail_limit(self.used)) & ~is_rounding
        self._separated = (self.counts[Status.SEPARATED] > 0) & (Status.SEPARATED not in settings["exclude"])
        self.unreliable = np.asarray(self._left_out | self._heavy | self._separated)

    @property
    def notes(self) -> list[str]:
        """What to know before trusting the numbers. The table ends with these."""
        settings, gives_some = self._record.settings, self.intervals.any(axis=-1)[self._exists.any(axis=-1)]
        reasons = settings["interval_notes"]
        applicable = [
            (True, "± is one Monte Carlo standard error."),
            (
                gives_some.any(),
                f"coverage is that of {100 * self.level:g}% intervals: Student's t for least squares, and otherwise "
                "Wald's. model_se is the root mean square of the standard errors that the fits report.",
            ),
            *((True, note) for note in (*reasons, *self._record.notes(), *settings["source_notes"])),
            (
                not gives_some.all(),
                "coverage and model_se are blank where no fit reported a standard error. Least squares, logistic and "
                "Poisson regression report them, without a penalty and with enough rows.",
            ),
            (
                ((self.intervals < self.used[..., None]) & (self.intervals > 0)).any(),
                "Some fits gave no interval for a coefficient. They do not count towards its coverage or model_se.",
            ),
            *((True, note) for note in status_notes(self.counts, settings["exclude"])),
            (self._left_out.any(), f"unreliable: over {MOST_LEFT_OUT:.0%} of a cell's fits were left out."),
            (
                self._heavy.any(),
                "unreliable: one replicate carries much of a cell's squared error, which may be infinite.",
            ),
            (
                self._separated.any(),
                "unreliable: separated fits are kept, whose coefficients depend on when the solver stopped. "
                "Add 'separated' to exclude, or use a penalty.",
            ),
        ]
        return [note for applies, note in applicable if applies]

    def _series(self) -> Series:
        return {name: (getattr(self, name), getattr(self.stderr, name)) for name in Performance._fields}

    def _shown(self) -> list[str]:
        names = ["bias", "variance", "mse", *["model_se", "coverage"] * bool(self.intervals.any())]
        return names + ["selected"] * bool((self.selected < 1).any())

    def _usual_terms(self) -> list[str]:
        return [name for name in self._shown() if name not in ("mse", "model_se")]

    def _title(self) -> str:
        return f"Coefficients over {self.replicates:,} replicates"

    def _row_columns(self) -> dict[str, list[Any]]:
        cells = {
            key: [value for value in values for _ in self.coef_names] for key, values in self._cell_columns().items()
        }
        return beside(cells, {"coefficient": list(self.coef_names) * self.used.size})

    def _by_coefficient(self, by_cell: np.ndarray) -> np.ndarray:
        return np.broadcast_to(by_cell[..., None], self.bias.shape)

    def table(self) -> Table:
        columns = {"truth": numbers(self.truth)}
        for name, (values, stderr) in self._chosen(self._shown()).items():
            cells = zip(estimates(values, stderr), np.isnan(values).flat, strict=True)
            columns[name] = [Number("") if unknown else cell for cell, unknown in cells]
        columns[""] = ["unreliable" * int(bad) for bad in self._by_coefficient(self.unreliable).flat]
        rows = np.flatnonzero(self._exists)
        return Table(self._title(), {n: [c[i] for i in rows] for n, c in self._with_cells(columns).items()}, self.notes)

    def _wide_frame(self) -> Any:
        columns = {"truth": self.truth} | {name: values for name, (values, _) in self._series().items()}
        columns |= {f"{name}_stderr": values for name, values in self.stderr._asdict().items()}
        by_cell = {name: self._by_coefficient(getattr(self, name)) for name in ("unreliable", "used")}
        return self._frame(columns | {"intervals": self.intervals} | by_cell)

    def to_dict(self) -> dict[str, Any]:
        """The attributes as strict JSON."""
        names = "coef_names", "truth", *Performance._fields, "stderr", "intervals", "counts", "used", "unreliable"
        names += "level", "replicates", "seed", "notes"
        return strict_json({"axes": self._labels()} | {name: getattr(self, name) for name in names})

    def plot(self, path: Target = None, *, terms: Any = None, x: Any = None, hue: Any = None, ax: Any = None) -> Any:
        """As for a `Study`, with a panel for each term. `x` and `hue` may also be `"coefficient"`."""
        varying = [name for name, values in self._labels().items() if len(values) > 1]
        numeric = [name for name in varying if not isinstance(self.axes[name][0], str)]
        if x is None and hue != "coefficient" and not numeric:
            x = "coefficient"
        if hue is None:
            hue = next(iter(varying), None) if x == "coefficient" else "coefficient"
        return super().plot(path, terms=terms, x=x, hue=hue, ax=ax)

    def _grid_plot(self, series: Series) -> GridPlot:
        axes, unreliable = (
            self._labels() | {"coefficient": list(self.coef_names)},
            self._by_coefficient(self.unreliable),
        )
        ideal = {"bias": 0.0, "coverage": self.level}
        return GridPlot(self._title(), ", ".join(series), axes, series, np.zeros_like(unreliable), unreliable, ideal)


def _performance(groups: Moments, whole: Moments) -> tuple[Performance, Performance]:
    """The measures and their standard errors. The shares' are binomial, and the variance's is a jackknife."""
    n, mean, squares = (dict(zip(TALLIED, np.moveaxis(part, -1, 0), strict=True)) for part in whole)
    mean = {name: np.where(n[name] > 0, values, np.nan) for name, values in mean.items()}
    of_mean = {name: np.sqrt(squares[name] / (n[name] - 1) / n[name]) for name in TALLIED}
    of_share = {name: np.sqrt(squares[name]) / n[name] for name in ("covered", "selected")}
    variance = np.where(n["error"] > 1, squares["error"] / (n["error"] - 1), np.nan)
    others = take(all_but_one(groups), (..., 0))
    model_se = np.sqrt(mean["squared_stderr"])
    values = Performance(mean["error"], variance, mean["squared_error"], model_se, mean["covered"], mean["selected"])
    return values, Performance(
        bias=of_mean["error"],
        variance=jackknife(variance, others.squares / (others.n - 1), groups.n[..., 0]),
        mse=of_mean["squared_error"],
        model_se=of_mean["squared_stderr"] / (2 * model_se),
        coverage=of_share["covered"],
        selected=of_share["selected"],
    )
