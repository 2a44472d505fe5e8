"""What the columns of `X` are, and what `y` is."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from jaxsl.data.frames import frame_like
from jaxsl.runtime.cores import over_rows
from jaxsl.runtime.users_code import PlainData


@dataclass(frozen=True)
class Schema(PlainData):
    """What the input columns are. A text column is held as codes into its sorted `levels`."""

    names: tuple[Any, ...] | None
    levels: tuple[tuple[Any, ...] | None, ...]
    declared: tuple[tuple[int, tuple[Any, ...]], ...] = ()
    """The columns of category or boolean type, each with the values that it may hold besides its `levels`.

    A text column's further values have the next codes. Those that only a test set holds are among them.
    """
    empty_frame: Any = field(default=None, compare=False, repr=False)
    """The user's frame without its rows, if they gave one."""

    @property
    def width(self) -> int:
        return len(self.levels)

    def label(self, column: int) -> str:
        return f"column {column}" if self.names is None else f"column {self.names[column]!r}"

    def name(self, column: int) -> str:
        return f"x{column}" if self.names is None else str(self.names[column])

    def position(self, column: Any, argument: str) -> int:
        """Of a column that `argument` gives by its name or its position."""
        if self.names is not None and isinstance(column, str) and column in self.names:
            return self.names.index(column)
        if isinstance(column, Integral) and not isinstance(column, bool) and -self.width <= int(column) < self.width:
            return int(column) % self.width
        names = "" if self.names is None else f" or names among {list(self.names)}"
        raise ValueError(f"{argument} must list positions in 0..{self.width - 1}{names}, got {column!r}.")

    def texts(self, column: int) -> tuple[Any, ...] | None:
        """What each code stands for, or `None` for a column of numbers."""
        levels = self.levels[column]
        return None if levels is None else levels + dict(self.declared).get(column, ())

    def categorical(self) -> tuple[int, ...]:
        """The columns of text, category or boolean type."""
        declared = dict(self.declared)
        return tuple(j for j, text in enumerate(self.levels) if (isinstance(text[0], str) if text else j in declared))

    def select(self, columns: Sequence[int]) -> "Schema":
        """That of these columns alone."""
        declared = dict(self.declared)
        return Schema(
            tuple(map(self.name, columns)),
            tuple(self.levels[j] for j in columns),
            tuple((place, declared[j]) for place, j in enumerate(columns) if j in declared),
        )

    def decoded(self, x: np.ndarray) -> Any:
        """Rows in the form that the user gave: a frame if it was one, and with text in place of its codes."""
        if self.empty_frame is None and not any(self.levels):
            return x
        columns = [
            values if text is None else np.array([*text, None], object)[np.nan_to_num(values, nan=-1).astype(int)]
            for values, text in zip(x.T, map(self.texts, range(self.width)), strict=True)
        ]
        return np.column_stack(columns) if self.empty_frame is None else frame_like(self.empty_frame, columns)

    def refuse_text(self, allowed: tuple[int, ...] = ()) -> None:
        """Raise if a column outside `allowed` holds text."""
        for column, levels in enumerate(self.levels):
            if levels is not None and column not in allowed:
                found = f"text such as {levels[-1]!r}. Code it, with Pipeline(OneHot(), model)"
                found = found if isinstance(levels[0], str) else f"times such as {levels[-1]}. Convert them to numbers"
                raise ValueError(f"X must hold numbers, but {self.label(column)} holds {found}.")

    def refuse_missing(self, x: np.ndarray, name: str = "X") -> None:
        if over_rows(lambda rows: np.isnan(rows).any(), x).any():
            row, column = np.argwhere(np.isnan(x))[0]
            raise ValueError(
                f"{name} holds nan in row {row}, {self.label(column)}. Every value must be present: drop the row, or "
                "fit Pipeline(Impute(), model), which fills it in."
            )


class Target(NamedTuple):
    """What `y` is."""

    classes: tuple[Any, ...] | None = None
    """The labels that `y = 0..K-1` stand for, or `None` for regression."""
    shape: tuple[int, ...] = ()
    """Of one row's `y`."""

    @property
    def n_classes(self) -> int | None:
        return None if self.classes is None else len(self.classes)

    @property
    def output_shape(self) -> tuple[int, ...]:
        """Of a model's output for one row: that of `y`, and for a classifier an axis over the classes."""
        return self.shape if self.classes is None else (*self.shape, len(self.classes))
