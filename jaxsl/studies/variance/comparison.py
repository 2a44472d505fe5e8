"""The paired difference between two cells of a study."""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jaxsl.base.source import TestSet
from jaxsl.engine.job import Job, Keys, drawn_by
from jaxsl.engine.record import Record
from jaxsl.engine.runner import start_chains
from jaxsl.engine.tallies import Tallies, take
from jaxsl.plan.planner import Plan, chains_of
from jaxsl.report.table import Table, Tabular, estimates, numbers, strict_json
from jaxsl.runtime.compiled import call_compiled
from jaxsl.runtime.precision import full_precision
from jaxsl.runtime.pytrees import replace
from jaxsl.studies.result import HEADINGS
from jaxsl.studies.uncertainty import all_but_one, jackknife, stderr_over_points, total
from jaxsl.studies.variance.disjoint import study_job
from jaxsl.studies.variance.predictions import Outputs, Predictions
from jaxsl.studies.variance.terms import Terms, difference, estimate, standard_errors


class Side(NamedTuple):
    """One of the two cells: the indices of its source and its model, and what the study knows of it."""

    source: int
    model: int
    test: TestSet
    loss: Any
    text: str
    unreliable: bool


class Comparison(Tabular):
    """The first cell's terms less the second's, over the replicates usable in both.

    Attributes:
        bias2, variance, noise, bias2_plus_noise, error, train_error: The differences, or `None` where unknown.
        stderr: Their standard errors from having finitely many replicates.
        test_stderr: Those from having finitely many test points, if both cells have the same random ones.
        details, details_stderr: As for a `Study`.
        used: The number of replicates usable in both.
        unreliable: Whether either cell is.
    """

    @np.errstate(all="ignore")
    def __init__(self, a: Side, b: Side, record: Record, plan: Plan | None) -> None:
        self._title, self.unreliable = f"Paired difference: ({a.text}) less ({b.text})", a.unreliable or b.unreliable
        tallies = [take(record.tallies[cell.source], (slice(None), [cell.model])) for cell in (a, b)]
        if any(part["train_error"].n.sum() < record.replicates for part in tallies):
            tallies = _on_common_replicates(a, b, record, plan)
        sizes = tallies[0]["train_error"].n
        self.used, self._left_out = int(sizes.sum()), record.replicates - int(sizes.sum())

        first, second = (estimate(part, cell.test, cell.loss) for part, cell in zip(tallies, (a, b), strict=True))
        gap = difference(first, second)
        train = [[merged(part["train_error"]).mean for part in tallies] for merged in (total, all_but_one)]
        terms = gap.terms | {"train_error": np.subtract(*train[0])}
        stderr = standard_errors(gap, sizes) | {
            "train_error": jackknife(terms["train_error"], np.subtract(*train[1]), sizes)
        }

        unknown = ["bias2", "noise"] * (a.test.observed or b.test.observed)
        unknown += ["train_error"] * bool(np.isnan(terms["train_error"]).all())

        def shown(values: dict[str, Any]) -> Terms:
            return Terms(*(None if n in unknown or n not in values else values[n].item() for n in Terms._fields))

        self.bias2, self.variance, self.noise, self.bias2_plus_noise, self.error, self.train_error = shown(terms)
        self.stderr, self.test_stderr = shown(stderr), None
        self.details = {name: value.item() for name, value in terms.items() if name not in Terms._fields}
        self.details_stderr = {name: stderr[name].item() for name in self.details}
        if a.test.random and np.array_equal(a.test.x, b.test.x) and np.array_equal(first.weights, second.weights):
            by_point = jax.tree.map(np.subtract, first.pointwise, second.pointwise)
            self.test_stderr = shown({name: stderr_over_points(v, first.weights) for name, v in by_point.items()})

    def to_dict(self) -> dict[str, Any]:
        """The attributes as strict JSON."""
        names = *Terms._fields, "stderr", "test_stderr", "details", "details_stderr", "used", "unreliable"
        return strict_json({name: getattr(self, name) for name in names})

    def table(self) -> Table:
        names = [name for name in Terms._fields if getattr(self, name) is not None]
        names = [name for name in names if name != "bias2_plus_noise" or self.bias2 is None]
        values = (np.array([getattr(part, name) for name in names]) for part in (self, self.stderr))
        columns = {"": [HEADINGS.get(name, name) for name in names], "difference": estimates(*values)}
        notes = [f"± is one standard error, from {self.used:,} paired replicates."]
        if self.test_stderr is not None:
            spreads = (getattr(self.test_stderr, name) for name in names)
            columns["test ±"] = numbers([np.nan if spread is None else spread for spread in spreads], digits=2)
            notes.append("test ± is the standard error from having finitely many test points.")
        if self._left_out:
            notes.append(f"{self._left_out:,} replicates that either cell left out are left out of both.")
        if self.unreliable:
            notes.append("A cell is unreliable, and so is the difference. The study's notes say why.")
        return Table(self._title, columns, notes)


class _Both(Job):
    """Two jobs of one cell each, tallied where both fits are usable."""

    jobs: tuple[Predictions, ...]

    def __call__(self, keys: Keys, numbers: Array) -> tuple[tuple[Outputs, ...], Array]:
        (first, first_done), (second, second_done) = (job(job.draw(keys), numbers) for job in self.jobs)
        return (first, second), first_done & second_done

    def tally(self, outputs: tuple[Outputs, ...], used: Array, numbers: Array) -> Tallies:
        for job, fits in zip(self.jobs, outputs, strict=True):
            used = job.usable(fits, used)[:, 0]
        return {"cells": [job.tally(fits, used, numbers) for job, fits in zip(self.jobs, outputs, strict=True)]}

    def after_host_work(self, drawn: Keys, numbers: np.ndarray) -> "_Both":
        def with_results(job: Predictions) -> Predictions:
            return replace(job.after_host_work(call_compiled(drawn_by, job.draws, drawn), numbers), draws=job.draws)

        return _Both(tuple(map(with_results, self.jobs)))

    def for_tallying(self) -> "_Both":
        return _Both(tuple(job.for_tallying() for job in self.jobs))

    def finish(self, tallies: Tallies) -> Tallies:
        return {"cells": [job.finish(part) for job, part in zip(self.jobs, tallies["cells"], strict=True)]}


def _on_common_replicates(a: Side, b: Side, record: Record, plan: Plan | None) -> list[Tallies]:
    """Tallies do not say which replicates were left out, so both cells are fitted again."""
    if plan is None:
        raise ValueError(
            "These cells left out replicates, so pairing them means fitting them again, and a saved study holds no "
            "models. Call bias_variance again, with the checkpoint if there is one, and compare its result."
        )
    plan.grid.check_unchanged()

    def jobs(side: Side) -> list[Predictions]:
        cell = plan.cells[side.source][side.model]
        cell.check_unchanged()
        ((_, chain),) = chains_of(
            [cell], functools.partial(study_job, loss=plan.loss, excluded=plan.excluded), record.replicates
        )
        return list(chain)

    with full_precision():
        first, second = jobs(a), jobs(b)
        pairs = itertools.zip_longest(first, second, fillvalue=min(first, second, key=len)[-1])
        (chain,) = start_chains([[_Both(pair) for pair in pairs]], record.replicates, None)
        for share in record.shares:
            chain.advance(share, record.seed)
        return chain.tallies()["cells"]
