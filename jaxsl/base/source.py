"""The source contract. A source turns keys into one training set and supplies test points; it knows no model."""

import abc
from typing import Any, NamedTuple, Self

from jaxtyping import Float, PRNGKeyArray

from jaxsl.data.arrays import TrainingSet
from jaxsl.data.schema import Schema
from jaxsl.runtime.precision import FullPrecisionMethods


class TestSet(NamedTuple):
    """The points at which a source scores every fit."""

    __test__ = False  # pyright: ignore[reportGeneralTypeIssues]  (tells pytest that this is no test)

    x: Float[Any, "points d"]
    """The inputs, one row per point."""
    target: Float[Any, "points *K"]
    """The true mean or the true class probabilities; on real data, the label, one-hot for a class."""
    noise: Any = None
    """The variance of a regression's noise, where it is known."""
    random: bool = False
    """Whether the points are a random sample, so that `test_stderr` means something."""
    observed: bool = False
    """Whether `target` is a label, and not the truth."""
    weights: Any = None
    """One per point, or `None` for equal weights."""
    out_of_bag: bool = False
    """Whether the points are the rows being resampled, each scored only by the fits that left it out.

    `sample` must then return these very rows, in this order, with weight 0 for those that it leaves out.
    """


class Source(FullPrecisionMethods):
    """Write `sample` and `test_set`. A source of class labels also has `classes`. Its fields can be swept by a grid."""

    @abc.abstractmethod
    def sample(self, input_key: PRNGKeyArray, label_key: PRNGKeyArray) -> TrainingSet:
        """One training set `(x, y, weights)`. The inputs must depend on `input_key` alone."""

    @abc.abstractmethod
    def test_set(self, key: PRNGKeyArray) -> TestSet:
        """The points at which every fit is scored."""

    @property
    def classes(self) -> tuple[Any, ...] | None:
        """The labels that `y = 0..K-1` stand for, or `None` for regression."""
        return None

    def _for_task(self, classify: bool) -> Self:
        """This source as a classifier or a regressor needs it, or an error that says why it cannot be."""
        if classify and self.classes is None:
            raise ValueError("A classifier needs class labels, but this source's y is continuous. Use a regressor.")
        if not classify and self.classes is not None:
            raise ValueError("A regressor needs numbers, but this source's y holds class labels. Use a classifier.")
        return self

    def check(self) -> None:
        """Raise if the source cannot be trusted. Drivers call this outside any tracing."""

    def schema(self, n_inputs: int) -> Schema:
        return Schema(None, (None,) * n_inputs)

    def notes(self) -> list[str]:
        """What a reader of the results should know about this source."""
        return []
