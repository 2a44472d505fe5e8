"""What a study of models on sources compares: its grid, with every model bound to every source's data."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxsl.core.code_space import check_programs
from jaxsl.core.fingerprints import Fingerprint
from jaxsl.core.precision import check_dtype, full_precision
from jaxsl.core.trees import replace, signature
from jaxsl.engine.host import runs_on_host
from jaxsl.engine.job import Job
from jaxsl.engine.record import Record
from jaxsl.engine.tallies import Tallies, take
from jaxsl.files.identity import Identity
from jaxsl.models.adopt import as_model, classifies
from jaxsl.models.base import Model, Setting, Shortcut
from jaxsl.solvers.status import Status
from jaxsl.sources.base import RowSource, Source, TestSet, TrainingSet
from jaxsl.studies.shared import probes
from jaxsl.studies.shared.blocks import blocks
from jaxsl.studies.shared.grid import Grid
from jaxsl.studies.shared.losses import choose_loss
from jaxsl.studies.shared.run import Work
from jaxsl.studies.shared.sampling import check_source, survey
from jaxsl.studies.shared.sizes import check_sizes
from jaxsl.studies.shared.statuses import excluded_statuses
from jaxsl.studies.variance.disjoint import sets_of
from jaxsl.studies.variance.estimators import adopt_estimators, estimator_fingerprint

AnyJob = TypeVar("AnyJob", bound=Job)


class Case(NamedTuple):
    """One setting of the source."""

    source: Source
    test: TestSet
    setting: Setting
    models: list[Model]
    functions: list[Fingerprint | None]
    """Of the user's code in each model, and last in the source."""

    def marked(self, job: AnyJob, positions: list[int]) -> AnyJob:
        """A job for some of the models, which is compiled again if the user's code in it has changed."""
        return replace(job, users_code=probes.keys_of([self.functions[i] for i in (*positions, -1)]))


class Design:
    def __init__(self, model: Any, source: Any, grid: Any, loss: Any, dtype: str, seed: int, exclude: Any = ()) -> None:
        """The arguments are those of `bias_variance`."""
        self.dtype, self.seed, self.excluded = check_dtype(dtype), seed, excluded_statuses(exclude)
        for one in source.values() if isinstance(source, Mapping) else [source]:
            check_source(one)
        self.grid = Grid(adopt_estimators(model), source, grid)
        models = [as_model(model) for model in self.grid.models]
        classify = classifies(models)
        self.loss = choose_loss(loss, classify)
        check_programs(len(set(map(signature, self.grid.sources))) * len({signature(m.family()) for m in models}))
        self._unbound = [(source.for_task(classify), models) for source in self.grid.sources]
        check_sizes([source for source, _ in self._unbound], models)
        self.cases = [self._case(*pair) for pair in self._unbound]

    def in_precision(self, dtype: str) -> "Design":
        if dtype == self.dtype:
            return self
        other = copy.copy(self)
        other.dtype = dtype
        other.cases = [other._case(*pair) for pair in self._unbound]
        return other

    def _case(self, source: Source, models: list[Model]) -> Case:
        test, rows, n_train = survey(source, self.seed)
        if test.x.shape[1] != rows.x.shape[1]:
            raise ValueError(f"x_test has {test.x.shape[1]} column(s), but the training inputs have {rows.x.shape[1]}.")
        schema, n_classes = source.schema(rows.x.shape[1]), len(source.classes or ())
        bound = [model.bind(schema, np.asarray(rows.x), n_classes or None, self.dtype) for model in models]
        for model in bound:
            model.check_labels(source.classes)
            model.check_categories(test.x, "The test set", schema)  # `bind` sees only the training rows
        pooled = isinstance(source, RowSource) and sets_of(source) == 1
        setting = Setting(*rows, pooled, n_train, test.x, self.loss, self.dtype, source.classes)
        return Case(source, test, setting, bound, _functions(source, setting, bound))

    def work(self, kind: str, job: Callable[[Shortcut, Case], Job], pooled: bool = True, **settings: Any) -> Work:
        """A task for each block, with a job for each way of fitting it. Its tallies are by case and cell."""
        known = [case.setting._replace(pooled=pooled and case.setting.pooled) for case in self.cases]
        found = [blocks(case.models, setting, self.dtype) for case, setting in zip(self.cases, known, strict=True)]

        def collect(parts: list[Tallies]) -> list[Tallies]:
            supply = iter(parts)
            return [_in_cell_order([(block.positions, next(supply)) for block in own]) for own in found]

        owned = [(case, block) for case, own in zip(self.cases, found, strict=True) for block in own]
        jobs = [[case.marked(job(way, case), block.positions) for way in block.ways] for case, block in owned]
        identity = Identity.of(self.grid.given, probes.distinct([f for case in self.cases for f in case.functions]))
        return Work(jobs, collect, Record(kind, self._settings() | settings, self._arrays(), identity=identity))

    def check_unchanged(self, number: int) -> None:
        """Before fitting one case's models again, long after the study."""
        case = self.cases[number]
        with full_precision():
            before, now = case.functions, _functions(case.source, case.setting, case.models)
            probes.refuse_changes(*map(probes.distinct, (before, now)), "the study was run", "run the study again")

    def _settings(self) -> dict[str, Any]:
        """What the results need to be read, as JSON."""
        return {
            "axes": self.grid.labelled_axes(),
            "loss": self.loss.name,
            "dtype": self.dtype,
            "exclude": [status.value for status in Status if self.excluded[status.code]],
            "source_notes": list(dict.fromkeys(note for case in self.cases for note in case.source.notes())),
            "sets": [sets_of(case.source) for case in self.cases],
            "inputs": [str(name) for name in self.cases[0].source.schema(0).names or ()],
        }

    def _arrays(self) -> dict[str, Any]:
        return {
            "tests": [case.test._asdict() for case in self.cases],
            "source_index": self.grid.source_index,
            "model_index": self.grid.model_index,
        }


def _functions(source: Source, setting: Setting, models: list[Model]) -> list[Fingerprint | None]:
    traceable = [None if runs_on_host(model) else model for model in models]
    rows = TrainingSet(setting.x, setting.y, setting.weights)
    found = probes.of_models(traceable, setting.dtype or "float64", rows, setting.n_train, setting.x_test)
    found = [own or estimator_fingerprint(model, setting) for own, model in zip(found, models, strict=True)]
    return [*found, *probes.of_sources([source])]


def _in_cell_order(parts: list[tuple[list[int], Tallies]]) -> Tallies:
    if len(parts) == 1:
        return parts[0][1]
    joined = jax.tree.map(lambda *arrays: np.concatenate(arrays, axis=1), *(tallies for _, tallies in parts))
    return take(joined, (slice(None), np.argsort([cell for cells, _ in parts for cell in cells])))
