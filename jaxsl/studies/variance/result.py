"""The result of a bias-variance study."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxsl.base.source import TestSet
from jaxsl.data.checks import check_whole
from jaxsl.decision.losses import loss_title
from jaxsl.engine.record import Record
from jaxsl.engine.tallies import take
from jaxsl.plan.grid import Axis, index_of, least
from jaxsl.plan.planner import Plan
from jaxsl.report.canvas import Target
from jaxsl.report.curves import GridPlot
from jaxsl.report.fits import plot_fits
from jaxsl.report.table import Table, estimates, numbers, strict_json
from jaxsl.studies.result import HEADINGS, GridResult, Series, pad_and_stack
from jaxsl.studies.statuses import status_counts
from jaxsl.studies.variance.comparison import Comparison, Side
from jaxsl.studies.variance.diagnosis import diagnose, reading
from jaxsl.studies.variance.disjoint import disjoint_notes, splitters
from jaxsl.studies.variance.notes import Doubts, notes
from jaxsl.studies.variance.remedies import penalised
from jaxsl.studies.variance.replay import Replicate, replay, sample_fits
from jaxsl.studies.variance.terms import Summary, Terms, summarise


class Study(GridResult):
    """`error = bias2 + variance + noise`, for each cell of the grid.

    The terms `bias2`, `variance`, `noise`, `bias2_plus_noise` and `error` are averages over the test points, and
    `train_error` over the training rows. On real data nothing can tell bias from noise, so `bias2` and `noise` are
    `None`.

    Attributes:
        stderr: The terms' standard errors from having finitely many replicates.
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
    """

    def __init__(self, record: Record, plan: Plan | None = None) -> None:
        super().__init__(plan.grid.axes if plan else [Axis(*axis) for axis in record.settings["axes"]])
        self._record, self._plan = record, plan
        self._tests = [TestSet(**fields) for fields in record.arrays["tests"]]
        self.replicates, self.seed, self.loss = record.replicates, record.seed, record.settings["loss"]

        self._splitters = splitters(record.settings, len(self._tests))
        parts = [summarise(*source) for source in zip(record.tallies, self._tests, self._splitters, strict=True)]
        summary: Summary = jax.tree.map(self._onto_grid, *parts)
        self.bias2, self.variance, self.noise, self.bias2_plus_noise, self.error, self.train_error = self._terms(
            summary.terms
        )
        self.stderr, self.pointwise = self._terms(summary.stderr), self._terms(summary.pointwise)
        self.test_stderr = self._terms(summary.test_stderr) if any(test.random for test in self._tests) else None
        self.central, self.used, self.dropped_points = summary.central, summary.used, summary.dropped_points
        self.counts, self.largest_share = status_counts(summary.counts), summary.largest_share
        self.worst_replicate = summary.worst_replicate
        self.details = {name: values for name, values in summary.terms.items() if name not in Terms._fields}
        self.details_stderr = {name: summary.stderr[name] for name in self.details}
        points = [test.x for test in self._tests]
        self.x_test = points[0] if all(np.array_equal(x, points[0]) for x in points) else points

        self._doubts = Doubts.of(self, record.settings["exclude"])
        self.unreliable = np.asarray(np.any(self._doubts, axis=0))
        self._best = least(self.error, self._doubts.left_out, self._axes)
        self.best = self._choices(self._best)

    def _onto_grid(self, *by_source: np.ndarray) -> np.ndarray:
        index = self._record.arrays["source_index"], self._record.arrays["model_index"]
        return np.asarray(pad_and_stack(by_source)[index])

    def _terms(self, by_name: Mapping[str, Any]) -> Terms:
        terms = Terms(*map(by_name.get, Terms._fields))
        terms = terms if self._record.settings.get("trained", True) else terms._replace(train_error=None)
        return terms._replace(bias2=None, noise=None) if all(test.observed for test in self._tests) else terms

    def _series(self) -> Series:
        series = {
            name: (values, getattr(self.stderr, name))
            for name in Terms._fields
            if (values := getattr(self, name)) is not None
        }
        return series | {name: (values, self.details_stderr[name]) for name, values in self.details.items()}

    def _shown(self) -> list[str]:
        names = ["bias2"] * (self.bias2 is not None) + ["bias2_plus_noise"] * any(t.observed for t in self._tests)
        names += ["variance", *["noise"] * (self.noise is not None), "error"]
        return names + ["train_error"] * (self.train_error is not None)

    def _usual_terms(self) -> list[str]:
        return list(dict.fromkeys(["error", *self._shown()]))

    def _grid_plot(self, series: Series) -> GridPlot:
        best = self._marked(self._best if next(iter(series)) == "error" else [])
        return GridPlot(self._title(), loss_title(self.loss), self._labels(), series, best, self.unreliable)

    def _title(self) -> str:
        return f"Bias and variance under {loss_title(self.loss)}, {self.replicates:,} replicates"

    def table(self) -> Table:
        names = self._shown() + [name for name in ("disagreement", "diversity") if name in self.details]
        columns = {HEADINGS.get(name, name): estimates(*pair) for name, pair in self._chosen(names).items()}
        if self.test_stderr is not None:
            columns["test ±"] = numbers(self.test_stderr.error, digits=2)
        if (self.used < self.replicates).any():
            columns["left out"] = [f"{self.replicates - used:,}" for used in self.used.flat]
        marks = zip(self._marked(self._best).flat, self.unreliable.flat, strict=True)
        columns[""] = [", ".join(["best"] * int(best) + ["unreliable"] * int(bad)) for best, bad in marks]
        return Table(self._title(), self._with_cells(columns), [note for note in (self.reading, *self.notes) if note])

    @property
    def notes(self) -> list[str]:
        """What to know before trusting the numbers. The table ends with these."""
        observed = any(test.observed for test in self._tests)
        settings = self._record.settings
        own = notes(self, self._labelled_axes(), self._doubts, observed, settings)
        return self._record.notes() + own + disjoint_notes(settings)

    @property
    def diagnosis(self) -> np.ndarray:
        """For each cell, "underfits" where bias dominates, "overfits" where variance does, and otherwise ""."""
        model_axes = tuple(i for i, axis in enumerate(self._axes) if not axis.varies_source)
        return diagnose(self, model_axes, self._mask(self._best))

    @property
    def reading(self) -> str:
        """The diagnosis in plain words. Empty if neither term is seen to dominate in any cell."""
        axes, names = self._labelled_axes(), [self._describe(index) for index in np.ndindex(self.shape)]
        return reading(self, axes, names, penalised(axes, self._record.identity.settings))

    def compare(self, a: Any, b: Any) -> Comparison:
        """The terms of cell `a` less those of cell `b`, with the standard errors that their pairing earns.

        A cell is a setting such as `{"model": "lda", "n_train": 50}`, or just the value if there is one axis.
        Where either cell left out replicates, both are fitted again on those usable in both.
        """

        def cell(setting: Any) -> Side:
            index = index_of(self._axes, setting)
            source, model = self._place(index)
            facts = self._tests[source], self._splitters[source], self._describe(index), bool(self.unreliable[index])
            return Side(source, model, *facts)

        return Comparison(cell(a), cell(b), self._record, self._plan)

    def extremes(self, cell: Mapping[str, Any] | None = None, count: int = 5) -> dict[int, float]:
        """The numbers and test errors of a cell's worst replicates, the very worst first. `replay` shows them.

        The study keeps the worst of each of its 64 groups. `cell` is as for `plot_fits`.
        """
        source, model = self._place(self._index(cell))
        found, errors, numbers, _ = take(self._record.tallies[source]["worst"], (slice(None), model))
        ranked = sorted(zip(numbers[found].tolist(), errors[found].tolist(), strict=True), key=lambda r: (-r[1], r[0]))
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

    def _index(self, cell: Mapping[str, Any] | None) -> tuple[int, ...]:
        return self._best[0] if cell is None and self._best else index_of(self._axes, cell or {})

    def _place(self, index: tuple[int, ...]) -> tuple[int, int]:
        return int(self._record.arrays["source_index"][index]), int(self._record.arrays["model_index"][index])

    def _sample_fits(self, source: int, model: int, count: int) -> np.ndarray:
        if self._plan is None:
            return np.empty((0, len(self._tests[source].x)))
        return sample_fits(self._plan, source, model, count)

    def _wide_frame(self) -> Any:
        columns = {name: getattr(self, name) for name in Terms._fields}
        for kind in "stderr", "test_stderr":
            if (terms := getattr(self, kind)) is not None:
                columns |= {f"{name}_{kind}": values for name, values in terms._asdict().items()}
        counts = {str(status): count for status, count in self.counts.items()}
        return self._frame(columns | self.details | {"unreliable": self.unreliable, "used": self.used} | counts)

    def to_dict(self) -> dict[str, Any]:
        """The attributes, less those with an axis over test points, as strict JSON."""
        names = [*Terms._fields, "stderr", "test_stderr", "details", "details_stderr", "unreliable", "largest_share"]
        names += ["counts", "used", "dropped_points", "worst_replicate", "diagnosis", "replicates", "seed", "loss"]
        values = {name: getattr(self, name) for name in (*names, "fitted_by", "notes")}
        return strict_json({"axes": self._labels(), "best": self._choices(self._best, labelled=True)} | values)

    def plot_fits(
        self, path: Target = None, *, cell: Mapping[str, Any] | None = None, count: int = 20, ax: Any = None
    ) -> Any:
        """For a regression on one input, draw `count` fits with the mean and spread of all, and the truth.

        `cell` is a setting such as `{"degree": 3}`, by default the best.
        """
        index = self._index(cell)
        source, model = self._place(index)
        test = self._tests[source]
        if test.x.shape[1] != 1 or test.target.ndim != 1:
            raise ValueError(
                f"plot_fits needs a regression on one input, and this study has {test.x.shape[1]}. Use plot()."
            )
        points = slice(len(test.x))
        return plot_fits(
            test.x[:, 0],
            self._sample_fits(source, model, count),
            self.central[index][points],
            np.sqrt(self.pointwise.variance[index][points]),
            test.target,
            observed=test.observed,
            title=self._describe(index),
            x_label=next(iter(self._record.settings["inputs"]), "x"),
            path=path,
            ax=ax,
        )
