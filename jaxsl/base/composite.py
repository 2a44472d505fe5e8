"""The base of a model that holds other models."""

import abc
import operator
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import equinox as eqx
import numpy as np

from jaxsl.base import traits
from jaxsl.base.model import Model
from jaxsl.data.schema import Schema
from jaxsl.runtime.pytrees import replace


def within(model: Model) -> Iterator[Model]:
    """The model, and every model that it holds at any depth."""
    yield model
    for part in model.parts if isinstance(model, Composite) else ():
        yield from within(part)


def holds(model: Model, test: Callable[[Model], bool]) -> bool:
    """Whether the model, or any within it, passes the test."""
    return any(map(test, within(model)))


class Composite(Model):
    """Answers every question about itself from its `parts`. Write `parts`, `with_parts`, `train` and `apply`.

    Train and apply a part with `adopt.train` and `adopt.apply`, which round its inputs to `dtype` if it needs that.
    """

    dtype: eqx.AbstractVar[Any]

    narrows_inputs: ClassVar[bool] = True

    @property
    @abc.abstractmethod
    def parts(self) -> tuple[Model, ...]:
        """The models within, which are all classifiers or all regressors."""

    @abc.abstractmethod
    def with_parts(self, parts: tuple[Model, ...]) -> Self: ...

    def bind(self, schema: Schema, x: np.ndarray, n_classes: int | None, dtype: str) -> Self:
        parts = tuple(part.bind(schema, x, n_classes, dtype) for part in self.parts)
        return replace(self.with_parts(parts), dtype=dtype)

    @property
    def is_classifier(self) -> bool:
        return self.parts[0].is_classifier

    @property
    def n_classes(self) -> int | None:
        return getattr(self.parts[0], "n_classes", None)

    @property
    def heeds_weights(self) -> bool:
        return all(part.heeds_weights for part in self.parts)

    def with_classes(self, n_classes: int | None) -> Self:
        return self.with_parts(tuple(traits.with_classes(part, n_classes) for part in self.parts))

    def categorical_columns(self, schema: Schema) -> tuple[int, ...]:
        return traits.categorical_columns(self.parts[0], schema)

    def levels_by_column(self) -> dict[int, tuple[float, ...]]:
        return {column: levels for part in self.parts for column, levels in traits.levels_by_column(part).items()}

    def takes_gaps(self) -> bool:
        return all(map(traits.takes_gaps, self.parts))

    def takes_groups(self) -> bool:
        return any(map(traits.takes_groups, self.parts))

    def ignores_dtype(self) -> bool:
        return all(map(traits.ignores_dtype, self.parts))

    def check_labels(self, labels: tuple[Any, ...] | None) -> None:
        for part in self.parts:
            traits.check_labels(part, labels)

    def check_width(self, n_inputs: int) -> None:
        for part in self.parts:
            traits.check_width(part, n_inputs)

    def for_weights(self, weights: Any) -> Self:
        parts = tuple(traits.for_weights(part, weights) for part in self.parts)
        return self if all(map(operator.is_, parts, self.parts)) else self.with_parts(parts)

    def check_training_set(self, n_rows: int, total_weight: float, y: Any) -> None:
        for part in self.parts:
            traits.check_training_set(part, n_rows, total_weight, y)

    def default_loss(self) -> str | None:
        return traits.common_default_loss(self.parts)
