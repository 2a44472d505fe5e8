"""The plan of a study of models on sources: its cells, each with its test points drawn and its model bound."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxsl.core.code_space import check_programs
from jaxsl.core.fingerprints import Fingerprint
from jaxsl.core.lazy import LazyList
from jaxsl.core.precision import check_dtype, full_precision
from jaxsl.core.trees import own_method, replace, signature
from jaxsl.engine.job import Job
from jaxsl.engine.record import Record
from jaxsl.engine.tallies import Tallies, take
from jaxsl.files.identity import Identity
from jaxsl.fitters.base import Fitter, Survey
from jaxsl.fitters.groups import count_programs, group_cells
from jaxsl.models import traits
from jaxsl.models.adopt import as_model, classifies
from jaxsl.models.base import Model
from jaxsl.models.estimator import adopt_estimators
from jaxsl.solvers.status import Status
from jaxsl.sources.base import Source, TestSet
from jaxsl.sources.resampled import Resampled, sets_per_replicate
from jaxsl.studies.shared import probes
from jaxsl.studies.shared.grid import Grid
from jaxsl.studies.shared.losses import choose_loss
from jaxsl.studies.shared.options import RunOptions
from jaxsl.studies.shared.run import Run
from jaxsl.studies.shared.sampling import check_source, first_draws
from jaxsl.studies.shared.sizes import check_sizes
from jaxsl.studies.shared.statuses import excluded_statuses

AnyJob = TypeVar("AnyJob", bound=Job)


class Cell(NamedTuple):
    """One source and one model of the grid."""

    source: Source
    model: Model
    test: TestSet
    survey: Survey
    functions: tuple[Fingerprint | None, Fingerprint | None]
    """Of the user's code in the source, and in the model."""

    def check_unchanged(self) -> None:
        """Before fitting the cell again, long after the study."""
        with full_precision():
            now = *probes.of_sources([self.source]), *probes.of_models([self.model], self.survey)
        probes.refuse_changes(self.functions, now, "the study was run", "run the study again")


class Plan:
    """`cells[s][m]` is the grid's source `s` with its model `m`. The arguments are those of `bias_variance`."""

    def __init__(self, model: Any, source: Any, grid: Any, loss: Any, dtype: str, seed: int, exclude: Any = ()) -> None:
        self.dtype, self.seed, self.excluded = check_dtype(dtype), seed, excluded_statuses(exclude)
        for one in source.values() if isinstance(source, Mapping) else [source]:
            check_source(one)
        self.grid = Grid(adopt_estimators(model), source, grid)
        self._models = [as_model(model) for model in self.grid.models]
        classify = classifies(self._models)
        self.loss = choose_loss(loss, classify)
        check_programs(len(set(map(signature, self.grid.sources))) * count_programs(self._models))
        sources = [source.for_task(classify) for source in self.grid.sources]
        check_sizes(sources, self._models)
        self.cells = [self._cells_of(source) for source in sources]

    @property
    def first_cells(self) -> list[Cell]:
        """One for each source."""
        return [cells[0] for cells in self.cells]

    def in_precision(self, dtype: str) -> "Plan":
        if dtype == self.dtype:
            return self
        other = copy.copy(self)
        other.dtype = dtype
        other.cells = [other._cells_of(cell.source) for cell in self.first_cells]
        return other

    def _cells_of(self, source: Source) -> list[Cell]:
        test, rows, n_train = first_draws(source, self.seed)
        if test.x.shape[1] != rows.x.shape[1]:
            raise ValueError(f"x_test has {test.x.shape[1]} column(s), but the training inputs have {rows.x.shape[1]}.")
        schema, n_classes = source.schema(rows.x.shape[1]), len(source.classes or ())
        models = [model.bind(schema, np.asarray(rows.x), n_classes or None, self.dtype) for model in self._models]
        for model in models:
            traits.check_labels(model, source.classes)
            traits.check_categories(model, test.x, "The test set", schema)  # `bind` sees only the training rows
        pooled = type(source) is Resampled and sets_per_replicate(source) == 1
        survey = Survey(*rows, pooled, n_train, x_test=test.x, loss=self.loss, dtype=self.dtype, classes=source.classes)
        (of_source,), of_models = probes.of_sources([source]), probes.of_models(models, survey)
        return [
            Cell(source, model, test, survey, (of_source, own)) for model, own in zip(models, of_models, strict=True)
        ]

    def run(
        self, options: RunOptions, kind: str, job: Callable[[Fitter, Cell], Job], pooled: bool = True, **settings: Any
    ) -> Run:
        """A run with a chain of jobs for each group of cells. Its record has tallies by source, and then by model."""
        groups = [chains_of(cells, job, pooled) for cells in self.cells]

        def arrange(tallies_by_chain: list[Tallies]) -> list[Tallies]:
            supply = iter(tallies_by_chain)
            return [_in_cell_order([(indices, next(supply)) for indices, _ in own]) for own in groups]

        functions = [own for cells in self.cells for cell in cells for own in cell.functions]
        identity = Identity.of(self.grid.given, functions)
        blank = Record(kind, self._settings() | settings, self._arrays(), identity=identity)
        return Run(options, [chain for own in groups for _, chain in own], blank, arrange)

    def _settings(self) -> dict[str, Any]:
        """What the results need to be read, as JSON."""
        sources = [cell.source for cell in self.first_cells]
        return {
            "axes": self.grid.labelled_axes(),
            "loss": self.loss.name,
            "dtype": self.dtype,
            "exclude": [status.value for status in Status if self.excluded[status.code]],
            "source_notes": list(dict.fromkeys(note for one in sources for note in own_method(one, "notes")())),
            "sets": list(map(sets_per_replicate, sources)),
            "inputs": [str(name) for name in sources[0].schema(0).names or ()],
        }

    def _arrays(self) -> dict[str, Any]:
        return {
            "tests": [cell.test._asdict() for cell in self.first_cells],
            "source_index": self.grid.source_index,
            "model_index": self.grid.model_index,
        }


def chains_of(
    cells: Sequence[Cell], job: Callable[[Fitter, Cell], AnyJob], pooled: bool = True
) -> list[tuple[list[int], LazyList[AnyJob]]]:
    """For cells of one source: each group's cell indices, and a job for each of its fitters."""
    source, survey = cells[0].source, cells[0].survey
    is_subclass = isinstance(source, Resampled) and type(source) is not Resampled
    survey = survey._replace(pooled=pooled and survey.pooled)

    def wrap(indices: list[int], fitter: Fitter) -> AnyJob:
        users_code = probes.keys_of([own for i in indices for own in cells[i].functions])
        return replace(job(fitter, cells[0]), users_code=users_code)

    groups = group_cells([cell.model for cell in cells], survey, fast_paths=not is_subclass)
    return [(indices, LazyList(map(functools.partial(wrap, indices), fitters))) for indices, fitters in groups]


def _in_cell_order(parts: list[tuple[list[int], Tallies]]) -> Tallies:
    if len(parts) == 1:
        return parts[0][1]
    joined = jax.tree.map(lambda *arrays: np.concatenate(arrays, axis=1), *(tallies for _, tallies in parts))
    return take(joined, (slice(None), np.argsort([cell for cells, _ in parts for cell in cells])))
