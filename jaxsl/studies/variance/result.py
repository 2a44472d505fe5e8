"""The result of a bias-variance study."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxsl.base.source import TestSet
from jaxsl.data.checks import check_whole
from jaxsl.decision.losses import loss_title
from jaxsl.engine.record import Record
from jaxsl.engine.tallies import take
from jaxsl.plan.grid import index_of, least
from jaxsl.plan.planner import Plan
from jaxsl.report.canvas import Destination
from jaxsl.report.curves import GridPlot
from jaxsl.report.fits import plot_fits
from jaxsl.report.table import Table, numbers
from jaxsl.studies import statuses
from jaxsl.studies.result import ByName, Columns, GridResult, Index, Series, suffixed
from jaxsl.studies.variance.comparison import Comparison, Side
from jaxsl.studies.variance.diagnosis import advice_on_tails, diagnose, reading
from jaxsl.studies.variance.disjoint import disjoint_notes, splitters
from jaxsl.studies.variance.remedies import penalised
from jaxsl.studies.variance.replay import Replicate, replay, sample_fits
from jaxsl.studies.variance.terms import Summary, Terms, details_of, summarise

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class Study(GridResult):
    """What `bias_variance` returns: `error = bias2 + variance + noise`, for each cell of the grid.

    The terms `bias2`, `variance`, `noise`, `bias2_plus_noise` and `error` are averages over the test points, and
    `train_error` over the training rows. On real data nothing can tell bias from noise, so `bias2` and `noise` are
    `None`.

    Attributes:
        stderr: The terms' standard errors from having finitely many replicates, such as `stderr.variance`.
        test_stderr: Those from having finitely many test points, or `None` if the points are not a random sample.
        pointwise: The terms at each test point, on a last axis.
        central: The prediction that bias is measured from, at each test point.
        x_test: The test points; a list with one array per setting of the source, if they differ.
        details: For zero-one loss, `disagreement` and the three `kohavi_wolpert_*` terms. For `Bagging` under squared
            or Brier loss, `diversity` and `member_variance`.
        details_stderr: Their standard errors.
        counts: The number of fits by status.
        used: The number of fits that were not left out.
        dropped_points: The number of test points dropped for having fewer than two usable fits.
        largest_share: The largest share of the variance that one replicate was seen to carry.
        worst_replicate: The number of the replicate with the largest test error, or -1. See `extremes`.
        unreliable: True where many fits were left out, or the variance is heavy-tailed.
        best: The setting of least error. If the source varies too, a list with one for each of its settings.

    >>> import jaxsl as sl
    >>> study = sl.decompose([[1.0], [3.0], [5.0]], truth=[0.0])
    >>> study.error.round(2).item(), study.stderr.error.round(2).item()
    (11.67, 7.06)
    """

    _IN_JSON = (
        *Terms._fields,
        *("stderr", "test_stderr", "details", "details_stderr", "unreliable", "largest_share", "counts", "used"),
        *("dropped_points", "worst_replicate", "diagnosis", "replicates", "seed", "loss", "fitted_by", "notes"),
    )
    stderr: Terms

    def __init__(self, record: Record, plan: Plan | None = None) -> None:
        super().__init__(record, plan.grid.axes if plan else None)
        self.replicates, self.loss = record.replicates, record.settings["loss"]
        self._plan = plan
        self._tests = [TestSet(**fields) for fields in record.arrays["tests"]]
        self._splitters = splitters(record.settings, len(self._tests))
        by_source = [summarise(*source) for source in zip(record.tallies, self._tests, self._splitters, strict=True)]
        summary: Summary = jax.tree.map(self._onto_grid, *by_source)

        terms = self._known(summary.terms)
        self.bias2, self.variance, self.noise, self.bias2_plus_noise, self.error, self.train_error = terms
        self.stderr = self._known(summary.stderr)
        self.test_stderr = self._known(summary.test_stderr) if any(test.random for test in self._tests) else None
        self.details, self.details_stderr = ByName(details_of(summary.terms)), ByName(details_of(summary.stderr))

        self.pointwise, self.central = self._known(summary.pointwise), summary.central
        self.dropped_points = summary.dropped_points
        points = [test.x for test in self._tests]
        self.x_test = points[0] if all(np.array_equal(x, points[0]) for x in points) else points

        self.counts, self.used = statuses.status_counts(summary.counts), summary.used
        self.largest_share, self.worst_replicate = summary.largest_share, summary.worst_replicate
        self._doubts = statuses.Doubts(
            left_out=statuses.many_left_out(self.used, self.replicates),
            heavy_tail=statuses.heavy_tailed(self.largest_share, self.used),
            separated=statuses.keeps_separated(self.counts, record.settings["exclude"], self.loss),
        )
        self.unreliable = self._doubts.cells()
        self._chosen = {"best": least(self.error, self._doubts.left_out, self._axes)}
        self.best = self._settings(self._chosen["best"])

    def _known(self, by_name: Mapping[str, np.ndarray]) -> Terms:
        """The main terms, with `None` for those that no cell of this study can know."""
        terms = Terms(*(by_name.get(name) for name in Terms._fields))
        if not self._record.settings.get("trained", True):
            terms = terms._replace(train_error=None)
        if all(test.observed for test in self._tests):
            terms = terms._replace(bias2=None, noise=None)
        return terms

    @property
    def notes(self) -> list[str]:
        """What to know before trusting the numbers. The table ends with these."""
        settings = self._record.settings

        # What the numbers mean.
        notes = self._record.notes()
        notes.append("± is one standard error, from having finitely many replicates.")
        if self.test_stderr is not None:
            notes.append("test ± is the standard error of the error from having finitely many test points.")
        if settings.get("integrate_noise"):
            notes.append(
                "The label noise is integrated exactly, so a replicate draws only the inputs and the learner's key."
            )
        if any(test.observed for test in self._tests):
            notes.append(
                "On real data the truth is unknown, so nothing can split bias from noise. Both standard errors hold "
                "for this one data set: another sample of rows would give other values."
            )
        notes += [note.strip() for note in settings["source_notes"]]

        # What went wrong.
        notes += statuses.status_notes(self.counts, settings["exclude"])
        heavy = self._doubts.heavy_tail
        share = np.max(self.largest_share, where=heavy, initial=0)
        advice = advice_on_tails(self, [axis.labelled() for axis in self._axes], heavy) if heavy.any() else ""
        notes += self._doubts.notes(
            left_out=f"over {statuses.MOST_LEFT_OUT:.0%} of a cell's fits were left out, and the rest are a biased "
            "sample.",
            heavy_tail=f"one replicate carries up to {share:.1%} of a cell's variance. The variance is heavy-tailed "
            f"and may be infinite, so its standard error means little. {advice}",
        )
        if self.loss == "log" and np.isposinf(self.error).any():
            notes.append(
                "Where the error is infinite, some fit gave probability 0 to a class that can occur, so bias and "
                "variance are undefined. A fit that lacks a class does that: use stratify=True, or loss='brier'."
            )
        if self.loss == "poisson" and np.isposinf(self.error).any():
            notes.append(
                "Where the error is infinite, some fit predicted 0 or less, so bias and variance are undefined. Use "
                "PoissonRegression, or loss='squared'."
            )

        # What only some studies have.
        if "diversity" in self.details:
            notes.append(
                "diversity is the members' spread about their ensemble. One member alone has the variance plus that."
            )
        if self.loss == "zero_one":
            notes.append(
                "Under zero-one loss, variance is what scatter adds to the error, and can be negative. disagreement "
                "is the share of predictions that differ from the most common one."
            )
        if dropped := self.dropped_points.max():
            notes.append(f"Up to {dropped:,} test points had fewer than two usable fits, and were dropped.")
        return notes + disjoint_notes(settings)

    @property
    def diagnosis(self) -> np.ndarray:
        """For each cell, "underfits" where bias dominates, "overfits" where variance does, and otherwise "".

        A term dominates if it is over twice the other, and larger by over two standard errors. A cell gets no label
        if the other cells show that acting on it would not lower the error.
        """
        model_axes = tuple(i for i, axis in enumerate(self._axes) if not axis.varies_source)
        return diagnose(self, model_axes, self._mask(self._chosen["best"]))

    @property
    def reading(self) -> str:
        """The diagnosis in plain words. Empty if neither term is seen to dominate in any cell."""
        axes = [axis.labelled() for axis in self._axes]
        names = [self._describe(index) for index in np.ndindex(self.shape)]
        return reading(self, axes, names, penalised(axes, self._record.identity.settings))

    def table(self) -> Table:
        """The title, columns and notes that printing shows. The `reading` comes before the notes."""
        table, advice = super().table(), self.reading
        return table._replace(notes=[advice, *table.notes]) if advice else table

    def compare(self, a: Any, b: Any) -> Comparison:
        """The terms of cell `a` less those of cell `b`, with the standard errors of that paired difference.

        A cell is a setting such as `{"model": "lda", "n_train": 50}`, or just the value if there is one axis.
        Where either cell left out replicates, both are fitted again on those usable in both.

        >>> import jaxsl as sl
        >>> study = sl.decompose({"steady": [[1.0], [1.0], [1.0]], "wild": [[1.0], [3.0], [5.0]]}, truth=[0.0])
        >>> study.compare("wild", "steady").variance
        4.0
        """
        sides = []
        for setting in a, b:
            index = index_of(self._axes, setting)
            source, model = self._place(index)
            test, loss = self._tests[source], self._splitters[source]
            sides.append(Side(source, model, test, loss, self._describe(index), bool(self.unreliable[index])))
        return Comparison(sides[0], sides[1], self._record, self._plan)

    def extremes(self, cell: Mapping[str, Any] | None = None, count: int = 5) -> dict[int, float]:
        """The numbers and test errors of a cell's worst replicates, the very worst first. `replay` shows them.

        The study keeps the worst of each of its 64 groups. `cell` is as for `plot_fits`.

        >>> import jaxsl as sl
        >>> sl.decompose([[1.0], [5.0], [3.0]], truth=[0.0]).extremes(count=2)
        {1: 25.0, 2: 9.0}
        """
        source, model = self._place(self._index(cell))
        worst = take(self._record.tallies[source]["worst"], (slice(None), model))
        pairs = zip(worst.replicate[worst.found].tolist(), worst.score[worst.found].tolist(), strict=True)
        ranked = sorted(pairs, key=lambda pair: (-pair[1], pair[0]))  # a tie goes to the lower number
        return dict(ranked[: check_whole("count", count, low=1)])

    def replay(self, replicate: int, cell: Mapping[str, Any] | None = None) -> Replicate:
        """One replicate's training set and fit. `cell` is as for `plot_fits`."""
        if self._plan is None:
            raise ValueError("A file holds no models or data. Use jaxsl.replay(source, replicate, model, seed=...).")
        (source, model), grid = self._place(self._index(cell)), self._plan.grid
        grid.check_unchanged()
        self._plan.cells[source][model].check_unchanged()
        return replay(
            grid.sources[source],
            replicate,
            grid.models[self._plan.model_numbers[source][model]],
            seed=self.seed,
            dtype=self._plan.dtype,
        )

    def plot_fits(
        self,
        path: Destination = None,
        *,
        cell: Mapping[str, Any] | None = None,
        count: int = 20,
        ax: "Axes | None" = None,
    ) -> "Figure":
        """For a regression on one input, draw `count` fits with the mean and spread of all, and the truth.

        `cell` is a setting such as `{"degree": 3}`, by default the best. A study opened from a file holds no models,
        so it draws no single fits.
        """
        index = self._index(cell)
        source, model = self._place(index)
        test = self._tests[source]
        if test.x.shape[1] != 1 or test.target.ndim != 1:
            raise ValueError(
                f"plot_fits needs a regression on one input, and this study has {test.x.shape[1]}. Use plot()."
            )
        n_points = len(test.x)  # another source may have more, and then this one's arrays end in NaN
        fits = np.empty((0, n_points)) if self._plan is None else sample_fits(self._plan, source, model, count)
        return plot_fits(
            test.x[:, 0],
            fits,
            self.central[index][:n_points],
            np.sqrt(self.pointwise.variance[index][:n_points]),
            test.target,
            observed=test.observed,
            title=self._describe(index),
            x_label=next(iter(self._record.settings["inputs"]), "x"),
            path=path,
            ax=ax,
        )

    def _index(self, cell: Mapping[str, Any] | None) -> Index:
        """The index of the cell with this setting, or else of the best."""
        best = self._chosen["best"]
        return best[0] if cell is None and best else index_of(self._axes, cell or {})

    def _place(self, index: Index) -> tuple[int, int]:
        """The number of a cell's source, and of its model among that source's."""
        return int(self._record.arrays["source_index"][index]), int(self._record.arrays["model_index"][index])

    def _title(self) -> str:
        return f"Bias and variance under {loss_title(self.loss)}, {self.replicates:,} replicates"

    def _series(self) -> Series:
        details = {name: (values, self.details_stderr[name]) for name, values in self.details.items()}
        return super()._series() | details

    def _main_terms(self) -> list[str]:
        """The terms of the table. Bias and noise are summed only if some source cannot tell them apart."""
        names = ["bias2", "bias2_plus_noise", "variance", "noise", "error", "train_error"]
        if not any(test.observed for test in self._tests):
            names.remove("bias2_plus_noise")
        return [name for name in names if getattr(self, name) is not None]

    def _columns(self) -> Columns:
        details = [name for name in ("disagreement", "diversity") if name in self.details]
        columns = self._estimates(self._main_terms() + details)
        if self.test_stderr is not None:
            columns["test ±"] = numbers(self.test_stderr.error, digits=2)
        if (self.used < self.replicates).any():
            columns["left out"] = [f"{self.replicates - used:,}" for used in self.used.flat]
        return self._with_keys(columns | {"": self._remarks(rules=["best"])})

    def _wide_frame(self) -> "pd.DataFrame":
        columns = {name: getattr(self, name) for name in Terms._fields}
        columns |= suffixed(self.stderr._asdict(), "stderr")
        if self.test_stderr is not None:
            columns |= suffixed(self.test_stderr._asdict(), "test_stderr")
        return self._frame(columns | self.details | {"unreliable": self.unreliable, "used": self.used} | self.counts)

    def _plotted_terms(self) -> list[str]:
        return ["error", *(name for name in self._main_terms() if name != "error")]

    def _adjust_plot(self, plot: GridPlot) -> GridPlot:
        return plot._replace(quantity=loss_title(self.loss))
