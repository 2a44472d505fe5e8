"""Divides the lines of a text file into records of fields. A quoted field may span lines."""

import io
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxsl.cli.separators import WHITESPACE, separator_hint


class TooManyFields(ValueError):
    """A record is longer than the first."""


@dataclass(frozen=True)
class Lines:
    """A file's lines, of which those from position `top` on hold the table."""

    path: Path
    lines: list[str]
    top: int
    sep: str

    def records(self, unnamed: int = 0) -> Any:
        """Every record as text, indexed by its first line. They may have `unnamed` more fields than the first."""
        padding = (' ""' if self.sep == WHITESPACE else self.sep) * unnamed
        data = "\n".join([self.lines[self.top] + padding, *self.lines[self.top + 1 :]]).encode()
        try:
            frame, starts = self._parse(data)
        except pd.errors.ParserError as error:
            if long := re.search(r"Expected (\d+) fields in line (\d+)", str(error)):
                raise self.too_many_fields(self._parse(data, int(long[2]) - 1)[1][-1], int(long[1])) from error
            if quote := re.search(r"EOF inside string starting at row (\d+)", str(error)):
                line = self._parse(data, int(quote[1]))[1][-1] if int(quote[1]) else self.top + 1
                raise self._open_quote(line) from error
            raise ValueError(f"{self.path} cannot be read as a table: {error}") from error
        # A second stray quote closes the first, and the rows between them become one cell.
        for row in np.flatnonzero(np.diff(starts) > 1):
            if all(self._pieces(line) >= frame.shape[1] for line in self.lines[starts[row] - 1 : starts[row + 1] - 1]):
                raise self._open_quote(starts[row])
        return frame.set_axis(starts[:-1])

    def count_fields(self, records: Any) -> Any:
        """How many fields the file gives each of these records. pandas fills a short one with empty cells."""
        if records.empty:
            return pd.Series(0, records.index)
        spans = zip(records.index - 1, records.index + _count(records, "\n"), strict=True)
        texts = ["\n".join(self.lines[start:stop]) for start, stop in spans]
        if self.sep == WHITESPACE:
            return pd.Series([len(re.findall(r'(?:"[^"]*")+[^ \t]*|[^ \t]+', text)) for text in texts], records.index)
        return pd.Series([text.count(self.sep) + 1 for text in texts], records.index) - _count(records, self.sep)

    def too_many_fields(self, line: int, width: int) -> TooManyFields:
        first, sep = self.lines[self.top], " " if self.sep == WHITESPACE else self.sep
        if first.lower().startswith("sep="):
            advice = f"That is a note for Excel: add --skip-rows {self.top + 1} --sep {first[4:]!r}."
        elif width == 1 and (hint := separator_hint(first, sep)):
            advice = f"{hint.strip()} If it is a title, add --skip-rows {line - 1}."
        elif width == 1:
            advice = f"If that is a title and the header is on line {line}, add --skip-rows {line - 1}."
        else:
            advice = (
                f'Name every column, and quote cells that hold {sep!r}, as in "1{sep}234". '
                "For a title above the header, use --skip-rows; for another separator, --sep."
            )
        fault = f"line {line} has more fields than the {width} of line {self.top + 1}, {first[:60]!r}"
        return TooManyFields(f"{self.path}, {fault}. {advice}")

    def _parse(self, data: bytes, count: int | None = None) -> tuple[Any, np.ndarray]:
        """With the line at which each record starts, and one more for the next."""
        # With header=None, pandas neither renames duplicates nor takes an extra field for an index.
        frame: Any = pd.read_csv(
            io.BytesIO(data),
            sep=self.sep,
            header=None,
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            low_memory=False,
            nrows=count,
        )
        one_line_each = len(frame) == data.count(b"\n") + (not data.endswith(b"\n"))
        lengths = np.ones(len(frame), dtype=int) + (0 if one_line_each else _count(frame, "\n"))
        return frame, self.top + 1 + np.concatenate([[0], np.cumsum(lengths)])

    def _pieces(self, line: str) -> int:
        return len(line.split(None if self.sep == WHITESPACE else self.sep))

    def _open_quote(self, line: int) -> ValueError:
        return ValueError(
            f'{self.path}, line {line}: a quote (") opens here and swallows the next rows. Close or remove it.'
        )


def _count(records: Any, char: str) -> Any:
    return sum(records[column].str.count(re.escape(char)).to_numpy() for column in records)
