"""A table as it was read: named columns, whose rows know their place in the file."""

import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from jaxsl.cli.options import FormatOptions, listed


@dataclass(frozen=True)
class Sheet:
    """`cells` has columns 0, 1, ... and is indexed by the number of each line or row, from 1."""

    source: str
    """The file, as a message names it."""
    header: list[str]
    cells: Any
    sep: str | None = None
    """The separator of a text file."""
    typed: bool = False
    """Whether the columns have types of their own, as in Parquet. If not, every cell is text."""
    ambiguous: bool = False
    """Whether another separator fits the file too."""
    advice: str = ""
    """Another way to read the file, which follows any error about its contents."""

    @property
    def unit(self) -> str:
        return "line" if self.sep else "row"

    def error(self, row: Any, column: int, message: str) -> ValueError:
        return ValueError(f"{self.place(row, column)}: {message}")

    def place(self, row: Any, column: int) -> str:
        return f"{self.source}, {self.unit} {row}, column {self.header[column]!r}"


@contextmanager
def advising(advice: str) -> Iterator[None]:
    """Add `advice` to the message of any `ValueError`."""
    try:
        yield
    except ValueError as error:
        if not advice:
            raise
        raise ValueError(f"{error} {advice}") from error


def fold(text: str) -> str:
    """What remains of a name when case, spacing and the composition of accents are ignored."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def stripped(records: Any) -> Any:
    return records.apply(lambda column: column.str.strip()) if len(records) else records


def is_filled(cells: Any) -> Any:
    """Whether each row has a cell that is not empty."""
    return (cells != "").any(axis=1)


def split_header(source: str, records: Any, options: FormatOptions) -> tuple[list[str], Any]:
    """The columns' names, up to the last that has one, and the rows of data. `records` are stripped text."""
    if not options.headerless:
        header = list(records.iloc[0])
        return header[: max((i + 1 for i, name in enumerate(header) if name), default=0)], records.iloc[1:]
    width = max((i + 1 for i in range(records.shape[1]) if (records[i] != "").any()), default=0)
    names = listed(options.names) or [str(i + 1) for i in range(width)]
    if not width <= len(names) <= records.shape[1]:
        raise ValueError(f"{source} has {width} column(s), but --names lists {len(names)}. Give each column a name.")
    return names, records
