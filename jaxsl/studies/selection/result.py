"""The result of cross-validation."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxsl.base.classifier import winner
from jaxsl.base.fitter import Fitter
from jaxsl.base.model import Model
from jaxsl.base.status import Status
from jaxsl.base.training_sets import UNUSED
from jaxsl.data.checks import check_whole
from jaxsl.decision.losses import loss_title
from jaxsl.engine.record import Record
from jaxsl.plan.grid import Axis, index_of, least
from jaxsl.report.curves import GridPlot
from jaxsl.report.table import Table, estimates, numbers, strict_json
from jaxsl.runtime.fingerprints import Fingerprint
from jaxsl.studies.fits.fit import FitError, announce
from jaxsl.studies.fits.result import Fit
from jaxsl.studies.result import GridResult, Series
from jaxsl.studies.selection.comparison import FoldComparison
from jaxsl.studies.selection.validation import Validation, by_fold
from jaxsl.studies.statuses import SEPARATED_NOTE, separated, status_notes


class Live(NamedTuple):
    """What a record does not hold: the data, and the models themselves."""

    validation: Validation
    models: list[Model]
    fitters: list[Fitter]
    axes: list[Axis]
    functions: list[Fingerprint | None]

    def model(self, number: int) -> Model:
        """One of the models, if it still computes what it did."""
        self.validation.check_code(self.models[number], self.functions[number])
        return self.models[number]


class CrossValidation(GridResult):
    """The error on held-out rows, for each cell of the grid.

    Attributes:
        error: The mean of `fold_errors`, in which a fold counts by the mean weight of its rows. NaN if any fold's fit
            diverged or is singular.
        stderr: Its standard error. With equal weights, the standard deviation of `fold_errors` over the root of the
            number of folds in one repeat. NaN for a single split.
        train_error: The plain mean over folds of the error on the rows trained on.
        fold_errors: Each fold's weighted mean loss, on a last axis.
        best: The setting of least error.
        simplest: Of the settings within one standard error of the best, that with the fewest coefficients and then
            the least `complexity`. `None` if the models state neither.
        counts: The number of fits by status.
        unreliable: True where a fold failed, or where separated fits enter a log or Brier loss.
        folds: The number of folds, over all repeats.
        classes: A classifier's labels, in the order of the probabilities' columns.
    """

    def __init__(self, record: Record, live: Live | None = None) -> None:
        super().__init__(live.axes if live else [Axis(*axis) for axis in record.settings["axes"]])
        self._record, self._live = record, live
        self.folds, self.seed, self.loss = record.replicates, record.seed, record.settings["loss"]
        self.classes = None if record.settings["labels"] is None else np.array(record.settings["labels"])

        status = by_fold(record, "status")
        failed = status >= Status.SINGULAR.code
        self.fold_errors = np.where(failed, np.nan, by_fold(record, "error"))
        train_errors = np.where(failed, np.nan, by_fold(record, "train_error"))
        times_held = np.bincount(record.arrays["held"][record.arrays["held"] != UNUSED])
        self._repeats = int(times_held.max())
        self._independent = independent = self.folds / times_held[times_held > 0].mean()  # repeats bring no new rows
        equal = np.ones(self.folds)
        self._fold_weights = fold_weights = record.arrays.get("fold_weights", equal)  # older files have none
        self.error, self.stderr = _mean_and_stderr(self.fold_errors, fold_weights, independent)
        self.train_error, self._train_stderr = _mean_and_stderr(train_errors, equal, independent)
        self.counts = {kind: np.asarray((status == kind.code).sum(axis=-1)) for kind in Status}
        self._failed = np.asarray(failed.any(axis=-1))
        self._overconfident = separated(self.counts, self.loss)
        self.unreliable = np.asarray(self._failed | self._overconfident)
        self._best = least(self.error, self._failed, self._axes)
        self._simplest = self._within_one_stderr()
        self.best, self.simplest = self._choices(self._best), self._choices(self._simplest)

    def _within_one_stderr(self) -> list[tuple[int, ...]]:
        if not self._best or not np.isfinite(self.stderr[best := self._best[0]]):
            return []
        near = np.flatnonzero(self.error <= self.error[best] + self.stderr[best])
        measures = self._record.arrays["complexity"][self._record.arrays["model_index"].flat[near]]
        stated = ~np.isnan(measures).any(axis=0)
        if len(near) > 1 and not stated.any():
            return []
        first = near[np.lexsort([self.error.flat[near], *measures.T[stated][::-1]])[0]]
        return [tuple(map(int, np.unravel_index(first, self.shape)))]

    def compare(self, a: Any, b: Any) -> FoldComparison:
        """The error of cell `a` less that of cell `b`, with the standard error of their differences fold by fold.

        A cell is a setting such as `{"model": "ridge", "l2": 1}`, or just the value if there is one axis.
        """
        first, second = (index_of(self._axes, cell) for cell in (a, b))
        with np.errstate(invalid="ignore"):
            gaps = self.fold_errors[first] - self.fold_errors[second]
        error, stderr = map(float, _mean_and_stderr(gaps, self._fold_weights, self._independent))
        title = f"Paired difference: ({self._describe(first)}) less ({self._describe(second)})"
        return FoldComparison(title, error, stderr, gaps, bool(self.unreliable[first] or self.unreliable[second]))

    def _model_number(self, cell: Mapping[str, Any] | None) -> int:
        if cell is None and not self._best:
            raise why_no_best(self.counts)
        index = self._best[0] if cell is None else index_of(self._axes, cell)
        return int(self._record.arrays["model_index"][index])

    def _alive(self) -> Live:
        if self._live is None:
            raise ValueError("This needs the data and the model, which a saved result lacks. Run cross_validate again.")
        return self._live

    @functools.cached_property
    def fit(self) -> Fit:
        """The best cell trained on all rows. It is computed when first asked for."""
        return self.refit()

    def refit(self, cell: Mapping[str, Any] | None = None) -> Fit:
        """A cell such as `cv.simplest`, by default the best, trained on all rows."""
        live, number = self._alive(), self._model_number(cell)
        return announce(live.validation.refit(live.model(number), live.fitters[number]))

    @functools.cached_property
    def predictions(self) -> np.ndarray:
        """The best cell's value or label for each row, from the first fit that held it out; else NaN or `None`."""
        if self.classes is None:
            return self.out_of_fold()
        votes = self._held_out(self._model_number(None), 0, _votes)
        labels, missing = self.classes[np.nan_to_num(votes).astype(int)], np.isnan(votes)
        return np.where(missing, np.array(None), labels) if missing.any() else labels

    def out_of_fold(self, cell: Mapping[str, Any] | None = None, repeat: int = 0) -> np.ndarray:
        """`(n,)` values or `(n, K)` probabilities, each from the fit that held its row out. NaN where none did.

        Args:
            cell: A setting such as `{"degree": 3}`, by default the best.
            repeat: Which of the times that a row was held out.
        """
        check_whole("repeat", repeat, high=self._repeats - 1)
        values = self._held_out(self._model_number(cell), repeat, lambda group: group["predictions"])
        return values if self.classes is None else np.exp(values)

    def _held_out(self, number: int, repeat: int, read: Callable[[Mapping[str, np.ndarray]], np.ndarray]) -> np.ndarray:
        """For one model, what `read` takes from a group's kept outputs, in the order of the data's rows."""
        record = self._record
        if "predictions" not in record.kept[0]:  # those of every cell would have been too many to keep
            live = self._alive()
            live.validation.check_unchanged()
            record, number = live.validation.run([live.model(number)], [], np.array(0))[0], 0
        place = record.arrays["order"][number]
        values = np.concatenate([read(group) for group in record.kept], axis=1)[:, place].astype(float)
        status = np.concatenate([group["status"] for group in record.kept], axis=1)[:, place]
        values[status >= Status.SINGULAR.code] = np.nan
        held = record.arrays["held"]
        rows, values = held[held != UNUSED], values[held != UNUSED]
        order = np.argsort(rows, kind="stable")
        wanted = order[np.arange(len(rows)) - np.searchsorted(rows[order], rows[order]) == repeat]
        result = np.full((record.settings["rows"], *values.shape[1:]), np.nan)
        result[rows[wanted]] = values[wanted]
        return result

    def _title(self) -> str:
        return f"Cross-validation under {loss_title(self.loss)}, {self.folds:,} fold{'s' * (self.folds > 1)}"

    def _marked(self, cells: list[tuple[int, ...]]) -> np.ndarray:
        """The cells to point out: none unless two or more models were compared, and one has a finite error."""
        compared = np.unique(self._record.arrays["model_index"][~np.isnan(self.error)])
        return self._mask(cells if len(compared) > 1 and np.isfinite(self.error).any() else [])

    def table(self) -> Table:
        columns = {"error": estimates(self.error, self.stderr)}
        columns["training error"] = numbers(self.train_error)
        marks = {"best": self._marked(self._best), "simplest": self._marked(self._simplest)}
        marks["unreliable"] = self.unreliable
        columns[""] = [", ".join(name for name in marks if marks[name].flat[i]) for i in range(self.error.size)]
        return Table(self._title(), self._with_cells(columns), self.notes)

    @property
    def notes(self) -> list[str]:
        """What to know before trusting the numbers. The table ends with these."""
        notes = ["± is one standard error, from the spread of the folds. They share training rows, so it is rough."]
        if self.folds == 1:
            notes = ["A single split has no spread of folds, so it gives no standard error."]
        if self._marked(self._simplest).any():
            notes.append("simplest is the simplest setting whose error is within one standard error of the best.")
        if self._marked(self._best).any():
            notes.append("The least of several errors is optimistic. Cross-validate a Tuned model for a fair estimate.")
        if "Tuned(" in self._record.provenance.get("model", ""):
            notes.append("For a Tuned model this is nested: each fold chooses its settings on its own training rows.")
        notes += status_notes(self.counts)
        if self._failed.any():
            notes.append(
                "unreliable: a fold's fit failed. A mean of the other folds would flatter it, so none is given."
            )
        if self._overconfident.any():
            notes.append(SEPARATED_NOTE)
        if self.loss == "log" and np.isposinf(self.error).any():
            notes.append(
                "Where the error is infinite, a fit gave probability 0 to the class of a held-out row. A fit that "
                "lacks a class does that: use stratified folds with two or more rows per class, or loss='brier'."
            )
        return notes

    def _wide_frame(self) -> Any:
        columns = {name: getattr(self, name) for name in ("error", "stderr", "train_error", "unreliable")}
        return self._frame(columns | {str(status): count for status, count in self.counts.items()})

    def to_dict(self) -> dict[str, Any]:
        """The attributes, less the fit and the predictions, as strict JSON."""
        names = (
            "error",
            "stderr",
            "train_error",
            "fold_errors",
            "counts",
            "unreliable",
            "folds",
            "seed",
            "loss",
            "fitted_by",
            "notes",
        )
        chosen = {"best": self._choices(self._best, True), "simplest": self._choices(self._simplest, True)}
        return strict_json({"axes": self._labels()} | chosen | {name: getattr(self, name) for name in names})

    @property
    def provenance(self) -> dict[str, Any]:
        """The `model`, `source`, `grid` and `seed` that this was computed from, and the libraries' `versions`."""
        return {"folds" if name == "replicates" else name: value for name, value in super().provenance.items()}

    def _series(self) -> Series:
        return {"error": (self.error, self.stderr), "train_error": (self.train_error, self._train_stderr)}

    def _grid_plot(self, series: Series) -> GridPlot:
        best = self._marked(self._best if next(iter(series)) == "error" else [])
        return GridPlot(self._title(), loss_title(self.loss), self._labels(), series, best, self.unreliable)


def _votes(group: Mapping[str, np.ndarray]) -> np.ndarray:
    """The predicted classes. A scikit-learn estimator's need not be the most probable, so they are kept as well."""
    return group["votes"] if "votes" in group else winner(group["predictions"])


def why_no_best(counts: Mapping[Status, np.ndarray]) -> FitError:
    """The error for a cross-validation in which every cell had a fold that failed."""
    return FitError(Status.DIVERGED if counts[Status.DIVERGED].any() else Status.SINGULAR)


def _mean_and_stderr(errors: np.ndarray, weights: np.ndarray, independent: float) -> tuple[np.ndarray, np.ndarray]:
    """The weighted mean over the last axis, and its standard error. One repeat has `independent` folds."""
    folds = len(weights)
    with np.errstate(invalid="ignore", over="ignore"):
        mean = (weights * errors).sum(axis=-1, keepdims=True) / weights.sum()
        variance = (folds / (folds - 1) if folds > 1 else np.nan) * (
            (weights / weights.sum() * (errors - mean)) ** 2
        ).sum(axis=-1)
        return mean[..., 0], np.asarray(np.sqrt(variance * folds / independent))
