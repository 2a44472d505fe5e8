"""What a study of models on sources compares: its grid, with every model bound to every source's data."""

from typing import Any, NamedTuple

import numpy as np

from jaxsl.engine.chunks import host_memory
from jaxsl.engine.tallies import GROUPS
from jaxsl.models.adopt import as_model
from jaxsl.models.base import Model, Setting
from jaxsl.solvers.status import Status
from jaxsl.sources.base import RowSource, Source, TestSet
from jaxsl.studies.disjoint import sets_of
from jaxsl.studies.estimators import adopt_estimators
from jaxsl.studies.fitting import Block, blocks
from jaxsl.studies.grid import Grid
from jaxsl.studies.losses import choose_loss
from jaxsl.studies.sampling import check_source, survey

_COPIES_OF_TALLIES = 24  # three arrays of tallies, and the standard errors' working copies


class Case(NamedTuple):
    """One setting of the source."""

    source: Source
    test: TestSet
    setting: Setting
    models: list[Model]


class Design:
    def __init__(
        self, model: Any, source: Any, grid: Any, loss: Any, dtype: str, seed: int, excluded: np.ndarray
    ) -> None:
        for one in source.values() if isinstance(source, dict) else [source]:
            check_source(one)
        self.grid = Grid(adopt_estimators(model), source, grid)
        self.dtype, self.seed, self.excluded = dtype, seed, excluded
        models = [as_model(model) for model in self.grid.models]
        classify = models[0].is_classifier
        if any(model.is_classifier != classify for model in models):
            raise ValueError(
                "model mixes classifiers and regressors, whose errors cannot be compared. Run two studies."
            )
        self.loss = choose_loss(loss, classify)
        self.cases = [self._case(source.for_task(classify), models) for source in self.grid.sources]

    def _case(self, source: Source, models: list[Model]) -> Case:
        test, rows, n_train = survey(source, self.seed)
        if test.x.shape[1] != rows.x.shape[1]:
            raise ValueError(f"x_test has {test.x.shape[1]} column(s), but the training inputs have {rows.x.shape[1]}.")
        entries = len(self.grid.sources) * len(models) * test.target.size
        if entries > (most := host_memory() // (8 * GROUPS * _COPIES_OF_TALLIES)):
            raise ValueError(
                f"Cells times test points (times classes) come to {entries:,}, and this machine's memory holds "
                f"{most:,}. Use a smaller grid or fewer test points."
            )
        schema, n_classes = source.schema(rows.x.shape[1]), source.classes and len(source.classes)
        bound = [model.bind(schema, np.asarray(rows.x), n_classes or None, self.dtype) for model in models]
        pooled = isinstance(source, RowSource) and sets_of(source) == 1
        return Case(source, test, Setting(*rows, pooled, n_train, test.x, self.loss, self.dtype, source.classes), bound)

    def blocks(self, case: Case) -> list[Block]:
        return blocks(case.models, case.setting, self.dtype)

    def settings(self) -> dict[str, Any]:
        """What the results need to be read, as JSON."""
        return {
            "axes": self.grid.labelled_axes(),
            "identity": self.grid.identity(),
            "loss": self.loss.name,
            "dtype": self.dtype,
            "exclude": [status.value for status in Status if self.excluded[status.code]],
            "source_notes": list(dict.fromkeys(note for case in self.cases for note in case.source.notes())),
            "sets": [sets_of(case.source) for case in self.cases],
            "inputs": [str(name) for name in self.cases[0].source.schema(0).names or ()],
        }

    def arrays(self) -> dict[str, Any]:
        return {
            "tests": [case.test._asdict() for case in self.cases],
            "source_index": self.grid.source_index,
            "model_index": self.grid.model_index,
        }
