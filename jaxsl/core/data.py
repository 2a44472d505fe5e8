"""Users' lists, arrays and frames as checked NumPy arrays. Rows are taken by position, and counted from 0."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from jaxsl.core.cores import over_rows
from jaxsl.core.precision import refuse_tracers

MAX_CLASSES = 1000


@dataclass(frozen=True)
class Schema:
    """What the input columns are. A text column is held as codes into its sorted `levels`."""

    names: tuple[Any, ...] | None
    levels: tuple[tuple[Any, ...] | None, ...]

    @property
    def width(self) -> int:
        return len(self.levels)

    def label(self, column: int) -> str:
        return f"column {column}" if self.names is None else f"column {self.names[column]!r}"

    def refuse_text(self, allowed: tuple[int, ...] = ()) -> None:
        """Raise if a column outside `allowed` holds text."""
        for column, levels in enumerate(self.levels):
            if levels is not None and column not in allowed:
                raise ValueError(
                    f"X must hold numbers, but {self.label(column)} holds text such as {levels[-1]!r}. "
                    "Convert it to numbers, encode it (pandas.get_dummies), or leave it out."
                )


def read_features(data: Any, name: str = "X", like: Schema | None = None) -> tuple[np.ndarray, Schema]:
    """An `(n, d)` float64 array and its schema. With `like`, columns are matched to it, by name if both have names."""
    refuse_tracers(data)
    columns, names = _columns(data, name)
    if like is not None:
        columns = _align(columns, names, like, name)
    schema = like or Schema(names, (None,) * len(columns))
    if isinstance(columns, np.ndarray) and not any(schema.levels):
        x = columns.T.astype(float, copy=False)
    else:
        coded = [_encode(values, f"{name} ({schema.label(j)})", like, j) for j, values in enumerate(columns)]
        x = np.stack([values for values, _ in coded], axis=1)
        schema = Schema(schema.names, tuple(levels for _, levels in coded))
    if not over_rows(lambda rows: np.isfinite(rows).all(), x).all():
        row, column = np.argwhere(~np.isfinite(x))[0]
        raise _not_finite(name, x[row, column], f"row {row}, {schema.label(column)}")
    return x, schema


def read_vector(data: Any, name: str, n_rows: int | None = None) -> np.ndarray:
    """One value per row, numbers or text, with none missing. A single column counts as a vector."""
    refuse_tracers(data)
    values = _array(data, name)
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1:
        raise ValueError(f"{name} must hold one value per row, got shape {values.shape}.")
    if n_rows is not None and len(values) != n_rows:
        raise ValueError(f"{name} has {len(values)} rows, but the inputs have {n_rows}. They must be equally long.")
    return _uniform(values, name)


def read_numbers(data: Any, name: str, n_rows: int | None = None) -> np.ndarray:
    """One finite float64 per row."""
    values = read_vector(data, name, n_rows)
    if values.dtype.kind not in "biuf":
        raise ValueError(
            f"{name} must hold numbers, but row 0 holds the text {values[0]!r}. "
            "Convert it to numbers, or use a classifier if these are class labels."
        )
    return values.astype(float)


def read_classes(labels: np.ndarray, name: str) -> tuple[Any, ...]:
    """The distinct labels of a checked vector, sorted."""
    classes = np.unique(labels)
    if classes.dtype.kind == "f" and (classes % 1).any():
        raise ValueError(
            f"{name} must hold class labels, but it is continuous, with values such as "
            f"{classes[np.argmax(classes % 1 != 0)]:g}. Use a regressor, or give the labels as integers or text."
        )
    rows_each = 4 if classes.dtype.kind == "f" else 2  # floats that happen to be whole are more often measurements
    if not 2 <= len(classes) <= MAX_CLASSES or len(classes) > max(20, len(labels) / rows_each):
        raise ValueError(
            f"{name} must hold 2 to {MAX_CLASSES} classes that recur, but it has {len(classes)} distinct value(s) in "
            f"{len(labels)} rows. If it is continuous, use a regressor."
        )
    return tuple(classes.tolist())


def read_target(data: Any, n_rows: int, classify: bool) -> tuple[np.ndarray, tuple[Any, ...] | None]:
    """`y` as floats; or as class numbers, with the labels that they stand for."""
    if not classify:
        return read_numbers(data, "y", n_rows), None
    labels = read_vector(data, "y", n_rows)
    classes = read_classes(labels, "y")
    return encode(labels, classes, "y"), classes


def read_weights(data: Any, n_rows: int) -> np.ndarray:
    if data is None:
        return np.ones(n_rows)
    weights = read_numbers(data, "weights", n_rows)
    if (weights < 0).any():
        row = np.argmax(weights < 0)
        raise ValueError(f"weights must be >= 0, but row {row} holds {weights[row]:g}.")
    if not weights.any():
        raise ValueError("weights are all 0. At least one row needs a positive weight.")
    return weights


def _array(data: Any, name: str) -> np.ndarray:
    if hasattr(data, "toarray") or np.ma.is_masked(data):
        raise ValueError(f"{name} must be dense and unmasked. Use .toarray(), or drop the masked rows.")
    try:
        values = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"{name} must be rectangular, but its rows differ in length.") from error
    if values.dtype.kind in "US":
        return np.asarray(data, dtype=object)  # NumPy would turn the numbers of a mixed list into text
    if values.dtype.kind not in "biufO":
        raise ValueError(f"{name} must hold real numbers, got {values.dtype}. Convert it to float first.")
    return values


def _columns(data: Any, name: str) -> tuple[Any, tuple[Any, ...] | None]:
    """The columns, as one `(d, n)` array if all are numeric, and a frame's column names."""
    names = tuple(data.columns) if hasattr(data, "columns") else None
    if names is not None and len(set(names)) < len(names):
        raise ValueError(f"{name} has several columns named {max(names, key=names.count)!r}. Rename or drop them.")
    values = _array(data, name)
    if values.ndim == 1:
        values = values[:, None]
    if values.ndim != 2 or 0 in values.shape:
        raise ValueError(f"{name} must have at least one row and one column, got shape {values.shape}.")
    return (list(values.T) if values.dtype == object else values.T), names


def _align(columns: Any, names: tuple[Any, ...] | None, like: Schema, name: str) -> Any:
    if names is not None and like.names is not None and names != like.names:
        if set(names) != set(like.names):
            raise ValueError(f"{name} has the columns {list(names)}, but the training data had {list(like.names)}.")
        return [columns[names.index(wanted)] for wanted in like.names]
    if len(columns) != like.width:
        raise ValueError(
            f"{name} has {len(columns)} column(s), but the training data had {like.width}. "
            "Give one row per case, also for a single case."
        )
    return columns


def _encode(values: np.ndarray, name: str, like: Schema | None, column: int) -> tuple[np.ndarray, Any]:
    """One column as floats, and its levels if it is text."""
    values = _uniform(values, name)
    levels = None if like is None else like.levels[column]
    if levels is None and (like is not None or values.dtype != object):
        return read_numbers(values, name), None
    levels = levels or tuple(np.unique(values))
    return encode(values, levels, name).astype(float), levels


def encode(values: np.ndarray, levels: Any, name: str) -> np.ndarray:
    """The position of each value among `levels`."""
    position = {level: code for code, level in enumerate(levels)}
    distinct, inverse = np.unique(values, return_inverse=True)
    codes = np.array([position.get(value, -1) for value in distinct.tolist()], dtype=np.int32)[inverse]
    if (codes < 0).any():
        row = np.argmax(codes < 0)
        raise ValueError(
            f"{name} holds {values.tolist()[row]!r} in row {row}, which the training data lack. "
            f"They hold {np.asarray(levels).tolist()[:20]}."
        )
    return codes


def _uniform(values: np.ndarray, name: str) -> np.ndarray:
    """A vector of finite numbers, or of text throughout."""
    if values.dtype == object:
        is_text = np.array([isinstance(value, str) for value in values], dtype=bool)
        for row in np.flatnonzero(~is_text):
            if not isinstance(values[row], Real | np.bool_) or values[row] != values[row]:
                raise _not_finite(name, values[row], f"row {row}")
        if is_text.all():
            return values
        if is_text.any():
            row = np.argmax(is_text)
            raise ValueError(f"{name} mixes numbers and text: row {row} holds {values[row]!r}. Correct or drop it.")
        values = np.array(values.tolist())
    if not np.isfinite(values).all():
        row = np.argmax(~np.isfinite(values))
        raise _not_finite(name, values[row], f"row {row}")
    return values


def _not_finite(name: str, value: Any, place: str) -> ValueError:
    return ValueError(
        f"{name} holds {value} in {place}. Every value must be present and finite: fill it or drop the row."
    )
