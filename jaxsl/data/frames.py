"""Takes a table apart into columns, and builds a frame again. It works on pandas and Polars, and imports neither."""

import datetime
import decimal
from numbers import Real
from typing import Any, NamedTuple

import numpy as np


class Column(NamedTuple):
    values: np.ndarray
    """Floats, with NaN for a gap. With `levels`, they are positions among those."""
    levels: tuple[Any, ...] | None = None
    """The distinct texts or dates, sorted."""
    declared: tuple[Any, ...] | None = None
    """For a category or boolean type, the values that it allows."""


def as_frame(table: Any) -> Any:
    """An Arrow table as a pandas frame, and anything else as it is."""
    return table.to_pandas() if hasattr(table, "column_names") and hasattr(table, "to_pandas") else table


def plain_value(value: Any) -> Any:
    """A `Decimal` is a float, and a bin of `pandas.cut` is its text, such as `(0, 10]`."""
    if isinstance(value, decimal.Decimal):
        return float(value)
    return str(value) if type(value).__name__ == "Interval" else value


def has_mixed_types(table: Any) -> bool:
    """Whether it is a frame that must be read column by column, as one array would lose its types."""
    if not hasattr(table, "dtypes") or not hasattr(table, "columns"):
        return False
    return not all(
        kind.is_numeric() if hasattr(kind, "is_numeric") else isinstance(kind, np.dtype) and kind.kind in "iuf"
        for kind in table.dtypes
    )


def read_column(series: Any, name: str) -> Column:
    kind = getattr(series, "dtype", None)
    declared = _categories(kind) if type(kind).__name__ in ("CategoricalDtype", "Enum") else None
    if isinstance(kind, np.dtype) and kind.kind in "iuf":
        return Column(np.asarray(series, float))
    try:
        codes, distinct = _factorised(series)
    except TypeError:
        raise ValueError(f"{name} holds lists or the like. Every cell must be one number or one text.") from None
    distinct = list(map(plain_value, distinct))
    present = [value for value in distinct if not _is_gap(value)]
    if present and all(isinstance(value, bool | np.bool_) for value in present):
        declared = False, True
    if all(isinstance(value, Real | np.bool_) for value in present):
        return Column(np.array([np.nan if _is_gap(v) else v for v in (*distinct, None)], float)[codes], None, declared)
    if not any(all(isinstance(value, kind) for value in present) for kind in (str, datetime.date, datetime.timedelta)):
        odd = next(value for value in present if not isinstance(value, Real | np.bool_))
        row = np.argmax(codes == next(i for i, value in enumerate(distinct) if value is odd))
        problem = "mixes numbers and text" if isinstance(odd, str) else "must hold numbers or text"
        raise ValueError(f"{name} {problem}: row {row} holds {odd!r}. Correct or drop it.")
    position = {level: code for code, level in enumerate(sorted(set(present)))}
    values = np.array([position.get(value, np.nan) for value in (*distinct, None)], float)[codes]
    return Column(values, tuple(position), declared)


def _categories(kind: Any) -> tuple[Any, ...]:
    return tuple(map(plain_value, kind.categories.to_list()))


def _factorised(series: Any) -> tuple[np.ndarray, list[Any]]:
    """Each row's position among the distinct values, or -1 for a gap. Hashing is many times faster than a sort."""
    if hasattr(series, "factorize"):
        codes, distinct = series.factorize()
        return codes, distinct.tolist()
    cells = series.to_list() if hasattr(series, "to_list") else series.tolist()
    position = {value: code for code, value in enumerate(dict.fromkeys(cells))}
    return np.fromiter(map(position.__getitem__, cells), np.intp, len(cells)), list(position)


def _is_gap(value: Any) -> bool:
    return (
        value is None or type(value).__name__ in ("NAType", "NaTType") or (isinstance(value, Real) and value != value)
    )


def empty_like(table: Any) -> Any:
    """A frame with the same columns and types but no rows, or `None` if this is no frame."""
    return table.head(0).__deepcopy__() if hasattr(table, "dtypes") and hasattr(table, "head") else None


def frame_like(empty: Any, columns: list[np.ndarray]) -> Any:
    """A frame with the names and types of `empty`. The columns hold floats, or objects with `None` for a gap."""
    if hasattr(empty, "iloc"):
        import pandas as pd

        def typed(values: np.ndarray, kind: Any) -> Any:
            if str(kind) == "object" and values.dtype == object:  # scikit-learn's imputer knows a gap by NaN
                return pd.Series(np.where(np.equal(values, np.array(None)), np.nan, values), dtype=object)
            if isinstance(kind, pd.CategoricalDtype):
                return pd.Categorical.from_codes(
                    pd.Index(_categories(kind), dtype=object).get_indexer(values), dtype=kind
                )
            if _would_round(values, kind.kind in "iub"):
                return values
            return values.astype(kind) if isinstance(kind, np.dtype) else pd.Series(values).astype(kind)

        return pd.DataFrame(dict(enumerate(map(typed, columns, empty.dtypes)))).set_axis(empty.columns, axis=1)
    import polars as pl

    series = (pl.Series(v.tolist()) if v.dtype == object else pl.Series(v, nan_to_null=True) for v in columns)
    kinds = zip(empty.schema.items(), columns, strict=True)
    casts: Any = {name: kind for (name, kind), values in kinds if not _would_round(values, kind.is_integer())}
    return pl.DataFrame(dict(zip(empty.columns, series, strict=True))).cast(casts)


def _would_round(values: np.ndarray, to_whole_numbers: bool) -> bool:
    """A column that was whole in training may hold anything at prediction."""
    return to_whole_numbers and values.dtype != object and bool((values % 1 != 0).any())
