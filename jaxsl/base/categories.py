"""The contract of a model that takes some of its inputs as categories.

Text reaches a model as codes, which are floats like every other input. A column's *levels* are the numbers that stand
for its categories.
"""

import abc

import equinox as eqx
import numpy as np

from jaxsl.data.reading import new_level
from jaxsl.data.schema import Schema

Levels = dict[int, tuple[float, ...]]
"""By the position of the column."""


class TakesCategories(eqx.Module):
    """A second base for a `Model`. Any other model refuses columns of text."""

    @abc.abstractmethod
    def categorical_columns(self, schema: Schema) -> tuple[int, ...]:
        """The inputs that it takes as categories."""

    @abc.abstractmethod
    def levels_by_column(self) -> Levels:
        """Once the model is bound, the levels that it knows."""

    def names_columns(self) -> bool:
        """Whether its settings refer to particular inputs, so that it cannot be fitted to a subset of them."""
        return False


def categorical_columns(model: object, schema: Schema) -> tuple[int, ...]:
    return model.categorical_columns(schema) if isinstance(model, TakesCategories) else ()


def levels_by_column(model: object) -> Levels:
    return model.levels_by_column() if isinstance(model, TakesCategories) else {}


def check_categories(model: object, x: np.ndarray, name: str, schema: Schema) -> None:
    """Raise if `x` holds a category outside the model's levels. In the pure layer, that gives NaN."""
    for column, levels in levels_by_column(model).items():
        unknown = ~np.isin(x[:, column], levels) & ~np.isnan(x[:, column])
        if seen := schema.levels[column]:  # further codes stand for text that only its type or a test set has
            unknown |= x[:, column] >= len(seen)
        if unknown.any():
            value, text = x[row := np.argmax(unknown), column].item(), schema.texts(column)
            shown = (text[int(value)], row, schema.levels[column]) if text else (value, row, levels)
            raise new_level(f"{name} ({schema.label(column)})", *shown)
