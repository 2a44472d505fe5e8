"""Refuses a study that is too large for memory. It looks only at shapes, so nothing is drawn or compiled."""

from collections.abc import Sequence
from typing import Any

import jax

from jaxsl.core.compiled import shape_of
from jaxsl.core.memory import check_room, host_memory
from jaxsl.engine.job import replicate_key
from jaxsl.engine.tallies import GROUPS
from jaxsl.models import traits
from jaxsl.models.base import Model
from jaxsl.sources.base import Source, TestSet
from jaxsl.sources.resampled import Resampled
from jaxsl.studies.shared.sampling import SURVEY_ROWS, training_shape

_COPIES_OF_TALLIES = 24  # three arrays of tallies, and the standard errors' working copies


def check_sizes(families: Sequence[tuple[Source, int]], models: Sequence[Model]) -> None:
    """Raise unless there is room to survey each source, and to tally every model at every test point.

    `families` holds the largest source of each, and how many there are like it.
    """
    targets = sum(_checked_targets(largest, models) * count for largest, count in families) * len(models)
    if targets > (most := host_memory() // (8 * GROUPS * _COPIES_OF_TALLIES)):
        raise ValueError(
            f"Cells times test points (times classes) come to {targets:,}, and the memory that this process can use "
            f"holds {most:,}. Use a smaller grid or fewer test points."
        )


def _checked_targets(source: Source, models: Sequence[Model]) -> int:
    """The number of test points, times the number of classes."""
    if type(source) is Resampled:  # its rows are in memory already
        return _entries(jax.eval_shape(lambda: _test_set(source).target))
    n, d = training_shape(source)
    for model in models:
        traits.check_width(model, d)
    test = shape_of(_test_set, source)
    if not isinstance(test, TestSet):  # the survey explains this
        return 0
    points = _entries(test.x) // max(d, 1)
    check_room("The test set", points, d, "Use fewer test points or columns.")
    check_room("The sample that a study first draws", max(n, SURVEY_ROWS) + points, d, "Use fewer rows or columns.")
    return _entries(test.target)


def _test_set(source: Source) -> Any:
    return source.test_set(replicate_key(0, 0))


def _entries(arrays: Any) -> int:
    return sum(getattr(leaf, "size", 1) for leaf in jax.tree.leaves(arrays))
