"""Reads a CSV, TSV or Parquet file into named columns whose rows know their place in the file."""

import io
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxsl.cli.options import DataOptions

_SEPARATORS = {";": "';'", "\t": "tab", ",": ",", "|": "'|'"}
_NOT_TEXT = ".xlsx", ".xls", ".ods", ".gz", ".zip", ".bz2", ".xz", ".npz"


@dataclass(frozen=True)
class Sheet:
    """`cells` has columns 0, 1, ... and is indexed by line number; or by row number, from 1, for Parquet."""

    path: Path
    header: list[str]
    cells: Any
    sep: str | None
    """`None` for Parquet, whose columns have types of their own."""

    @property
    def unit(self) -> str:
        return "line" if self.sep else "row"

    def error(self, row: Any, column: int, message: str) -> ValueError:
        return ValueError(f"{self.place(row, column)}: {message}")

    def place(self, row: Any, column: int) -> str:
        return f"{self.path}, {self.unit} {row}, column {self.header[column]!r}"


def fold(text: str) -> str:
    """What remains of a name when case, spacing and the composition of accents are ignored."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def separator_hint(line: str, sep: str | None) -> str:
    others = [char for char in _SEPARATORS if char != sep and char in line]
    return f" For the separator seen there, add --sep {_SEPARATORS[max(others, key=line.count)]}." if others else ""


def read_sheet(path: Path, options: DataOptions) -> Sheet:
    if not path.exists():
        raise ValueError(f"{path}: no such file.")
    if path.suffix.lower() in _NOT_TEXT:
        raise ValueError(f"{path}: only CSV, TSV and Parquet can be read. Unpack it, or save it as one of these.")
    sheet = _parquet(path) if is_parquet(path) else _delimited(path, options)
    if sheet.cells.empty:
        raise ValueError(f"{path} has a header, but no rows.")
    return sheet


def _parquet(path: Path) -> Sheet:
    try:
        frame = pd.read_parquet(path)
    except ImportError as error:
        raise ValueError(f"{path}: reading Parquet needs pyarrow. Install jaxsl[parquet].") from error
    except (ValueError, OSError) as error:
        raise ValueError(f"{path} cannot be read as Parquet: {error}") from error
    cells = frame.set_axis(range(frame.shape[1]), axis=1).set_axis(range(1, len(frame) + 1))
    return Sheet(path, [str(name).strip() for name in frame.columns], cells, None)


def _delimited(path: Path, options: DataOptions) -> Sheet:
    sep = options.sep if options.sep is not None else "\t" if path.suffix.lower() in (".tsv", ".tab") else ","
    sep = "\t" if sep in ("tab", r"\t") else sep
    if len(sep) != 1 or not sep.isascii() or sep in '"\r\n':
        raise ValueError(f"--sep must be one character such as ';', or the word tab; got {sep!r}.")
    if (skip := options.skip_rows or 0) < 0:
        raise ValueError(f"--skip-rows must be 0 or more, got {skip}.")
    lines = _text(path, options.encoding or "utf-8").split("\n")
    top = next((i for i in range(skip, len(lines)) if lines[i].replace(sep, "").replace('"', "").strip()), None)
    if top is None:
        raise ValueError(f"{path} is empty{f' after --skip-rows {skip}' if skip else ''}.")

    frame = _records(path, lines, top, sep)
    header = [name.strip() for name in frame.iloc[0]]
    cells = frame.iloc[1:].apply(lambda column: column.str.strip()) if len(frame) > 1 else frame.iloc[1:]
    cells = cells[(cells != "").any(axis=1)]
    width = max((i + 1 for i, name in enumerate(header) if name), default=0)
    beyond = (cells.iloc[:, width:] != "").any(axis=1)
    if beyond.any():
        raise _too_many_fields(path, beyond.idxmax(), lines, top, width, sep)

    # pandas pads a short row at its end, although the lost field may be any of them.
    for line in cells.index[cells[width - 1] == ""]:
        record = "".join(frame.loc[line])
        fields = "".join(lines[line - 1 : line + record.count("\n")]).count(sep) - record.count(sep) + 1
        if fields < width and not options.drop_missing:
            raise ValueError(
                f"{path}, line {line} has {fields} field(s), but the header has {width}. "
                "Correct or remove it, or add --drop-missing."
            )
        if fields < width:
            cells.loc[line] = ""
    return Sheet(path, header[:width], cells.iloc[:, :width], sep)


def _text(path: Path, encoding: str) -> str:
    advice = "Name its encoding, such as --encoding cp1252 or --encoding utf-16."
    try:
        text = path.read_text(encoding=encoding)
    except LookupError as error:
        raise ValueError(f"--encoding {encoding} is not known. Common ones are utf-8, cp1252 and utf-16.") from error
    except UnicodeError as error:
        before = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
        raise ValueError(f"{path}, line {len((before + b'.').splitlines())} is not {encoding}. {advice}") from error
    if "\0" in text:  # pandas would end the cell there
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{path}, line {line} holds a NUL byte, so it is not {encoding} text. {advice}")
    return text.removeprefix("\ufeff")


def _records(path: Path, lines: list[str], top: int, sep: str) -> Any:
    """Every record from the header on, as text, indexed by its first line."""

    def parse(count: int | None = None) -> tuple[Any, np.ndarray]:
        """With the line at which each record starts, and one more for the next. Quoted cells may span lines."""
        # With header=None, pandas neither renames duplicates nor takes an extra field for an index.
        frame: Any = pd.read_csv(
            io.StringIO(text),
            sep=sep,
            header=None,
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            low_memory=False,
            nrows=count,
        )
        breaks = sum(frame[column].str.count("\n").to_numpy() for column in frame) if '"' in text else 0
        return frame, top + 1 + np.cumsum([0, *(np.ones(len(frame), dtype=int) + breaks)])

    text = "\n".join(lines[top:])
    try:
        frame, starts = parse()
    except pd.errors.ParserError as error:
        if long := re.search(r"Expected (\d+) fields in line (\d+)", str(error)):
            raise _too_many_fields(path, parse(int(long[2]) - 1)[1][-1], lines, top, int(long[1]), sep) from error
        if quote := re.search(r"EOF inside string starting at row (\d+)", str(error)):
            raise _open_quote(path, parse(int(quote[1]))[1][-1] if int(quote[1]) else top + 1) from error
        raise ValueError(f"{path} cannot be read as a table: {error}") from error
    # A second stray quote closes the first, and the rows between them become one cell.
    for row in np.flatnonzero(np.diff(starts) > 1):
        if all(line.count(sep) >= frame.shape[1] - 1 for line in lines[starts[row] - 1 : starts[row + 1] - 1]):
            raise _open_quote(path, starts[row])
    return frame.set_axis(starts[:-1])


def _open_quote(path: Path, line: int) -> ValueError:
    return ValueError(f'{path}, line {line}: a quote (") opens here and swallows the next rows. Close or remove it.')


def _too_many_fields(path: Path, line: int, lines: list[str], top: int, width: int, sep: str) -> ValueError:
    start = (
        f"{path}, line {line} has more fields than the {width} of the header on line {top + 1}, {lines[top][:60]!r}."
    )
    if lines[top].lower().startswith("sep="):
        return ValueError(f"{start} That is a note for Excel: add --skip-rows {top + 1} --sep {lines[top][4:]!r}.")
    if width == 1 and (hint := separator_hint(lines[top], sep)):
        return ValueError(f"{start}{hint} If it is a title, add --skip-rows {line - 1}.")
    if width == 1:
        return ValueError(f"{start} If that is a title and the header is on line {line}, add --skip-rows {line - 1}.")
    return ValueError(
        f'{start} Name every column, a saved index too, and quote cells that hold {sep!r}, as in "1{sep}234". '
        "For a title above the header, use --skip-rows; for another separator, --sep."
    )
