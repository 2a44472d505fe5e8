"""Finds the columns that the options name, and refuses those that would be taken by mistake."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxsl.cli.options import DataOptions, flag, listed
from jaxsl.cli.separators import separator_hint
from jaxsl.cli.sheet import Sheet, fold

_INDEX_NAME = re.compile(r"|unnamed: \d+(\.\d+)?|index|id|level_\d+|__index_level_\d+__|row[ ._]?(names?|id)?|\.\.\.1")
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
_LINES_OF_TITLE = 30
_NAMES_SHOWN = 12
_ROWS_SAMPLED = 100
_NO_HEADER = "add --no-header, which names the columns 1, 2, 3, ..., or name them with --names a,b,c"


class Roles(NamedTuple):
    """Positions in the sheet."""

    target: int
    features: list[int]
    categorical: list[int]
    weights: int | None
    markers: dict[str, int]


def assign_roles(sheet: Sheet, options: DataOptions, markers: Mapping[str, str]) -> Roles:
    if options.target is None:
        raise ValueError(f"Name the column to predict with --target. {sheet.source} has {_names(sheet)}.")
    if options.features and options.ignore:
        raise ValueError("--ignore has no effect beside --features. Keep one of them.")
    if not options.headerless:
        refuse_missing_header(sheet, options.target)
    target = find_column(sheet, options.target, "--target")
    weights = None if options.weights is None else find_column(sheet, options.weights, "--weights")
    marked = {option: find_column(sheet, name, flag(option)) for option, name in markers.items()}
    for option, column in ({"weights": weights} | marked).items():
        if column == target:
            raise ValueError(f"{flag(option)} and --target name the same column. Choose another for one of them.")

    if options.features:
        features = _find_all(sheet, options.features, "--features")
        if target in features:
            raise ValueError(f"--features lists the target {sheet.header[target]!r}, which would predict itself.")
    else:
        features = _other_columns(sheet, {target, weights, *marked.values()}, options.ignore)
    categorical = _find_all(sheet, options.categorical, "--categorical")
    if stray := [sheet.header[column] for column in categorical if column not in features]:
        raise ValueError(f"--categorical lists {stray[0]!r}, which is not among the features.")
    return Roles(target, features, categorical, weights, marked)


def _other_columns(sheet: Sheet, taken: set[int | None], ignore: Sequence[str] | None) -> list[int]:
    ignored = _find_all(sheet, ignore, "--ignore")
    if taken.intersection(ignored):
        raise ValueError("--ignore lists the target, weights, groups or folds, which are no features. Leave it out.")
    features = [
        column
        for column, name in enumerate(sheet.header)
        if column not in taken and column not in ignored and (name or (sheet.cells[column] != "").any())
    ]
    if not features:
        raise ValueError(f"{sheet.source} has no column left to serve as a feature. It has {_names(sheet)}.")
    for column in features:
        name = sheet.header[column]
        if _INDEX_NAME.fullmatch(fold(name)) or (len(features) > 1 and _numbers_the_rows(sheet, column)):
            raise ValueError(
                f"{sheet.source}, column {column + 1} ({repr(name) if name else 'unnamed'}) looks like a saved index. "
                f"Leave it out with --ignore {name!r}, or list the columns to use in --features."
            )
        find_column(sheet, name, "a feature")
    return features


def _numbers_the_rows(sheet: Sheet, column: int) -> bool:
    def numbers(cells: Any) -> np.ndarray:
        return np.asarray(pd.to_numeric(cells.astype(str), errors="coerce"), dtype=float)

    first = numbers(sheet.cells[column].head(_ROWS_SAMPLED))  # which settles it for nearly every column
    if len(set(first)) < len(first) or (first != np.round(first)).any():
        return False
    values = np.sort(numbers(sheet.cells[column]))
    return len(values) >= 5 and values[0] in (0, 1) and bool((np.diff(values) == 1).all())


def _find_all(sheet: Sheet, given: Sequence[str] | None, flag: str) -> list[int]:
    """A name that holds a comma is matched whole."""
    known = set(map(fold, sheet.header))
    names = [name for text in given or () for name in ([text] if fold(text) in known else listed([text]))]
    found = [find_column(sheet, name, flag) for name in names]
    if len(set(found)) < len(found):
        raise ValueError(f"{flag} lists {sheet.header[max(found, key=found.count)]!r} twice.")
    return found


def find_column(sheet: Sheet, name: str, flag: str) -> int:
    wanted = fold(name)
    found = [column for column, other in enumerate(sheet.header) if fold(other) == wanted]
    if len(found) > 1:
        clash = " and ".join(f"{column + 1} ({sheet.header[column]!r})" for column in found)
        raise ValueError(f"{sheet.source}: columns {clash} have the same name, ignoring case and spaces. Rename one.")
    if not found:
        raise ValueError(
            f"{sheet.source} has no column {name!r} for {flag}. It has {_names(sheet)}.{_hint(sheet, wanted)}"
        )
    return found[0]


def _hint(sheet: Sheet, wanted: str) -> str:
    if sheet.typed:
        return ""
    if sheet.header == [str(i + 1) for i in range(len(sheet.header))]:
        return " To give the columns other names, use --names."
    first_rows = sheet.cells.head(_ROWS_SAMPLED)
    if wanted.isdecimal() or any(
        _NUMBER.fullmatch(name) or (name and (first_rows[column] == name).any())
        for column, name in enumerate(sheet.header)
    ):
        return f" If the file has no header, {_NO_HEADER}."
    for line, row in sheet.cells.head(_LINES_OF_TITLE).iterrows():
        if wanted in map(fold, row):
            return f" If the header is on {sheet.unit} {line}, add --skip-rows {line - 1}."
    if not sheet.sep:
        return ""
    hint = separator_hint("".join(sheet.header), sheet.sep)
    if hint or len(sheet.header) == 1:
        return hint or " If that is a title, use --skip-rows; for another separator, --sep."
    return "" if "".join(sheet.header).isascii() else " If accents look wrong there, set --encoding."


def refuse_missing_header(sheet: Sheet, target: str) -> None:
    """Numbers may be names, such as wavelengths beside a named target, or the 0, 1, 2 that pandas writes."""
    names = [name for name in sheet.header if name]
    numeric = sum(bool(_NUMBER.fullmatch(name)) for name in names)
    if sheet.typed or 2 * numeric < len(names) or names == [str(i) for i in range(len(names))]:
        return
    for column, name in enumerate(sheet.header):
        if fold(name) == fold(target) and not _NUMBER.fullmatch(name) and not (sheet.cells[column] == name).any():
            return
    raise ValueError(
        f"{sheet.source} seems to have no header: its first row holds {_names(sheet)}. "
        f"If so, {_NO_HEADER}. If not, check --skip-rows and --target."
    )


def _names(sheet: Sheet) -> str:
    more = len(sheet.header) - _NAMES_SHOWN
    return ", ".join(repr(name[:60]) for name in sheet.header[:_NAMES_SHOWN]) + (
        f" and {more} more" if more > 0 else ""
    )
