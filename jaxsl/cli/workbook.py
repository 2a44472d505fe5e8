"""Reads a sheet of an Excel workbook as the text that its CSV would hold, with every digit of each number."""

import warnings
from contextlib import closing
from pathlib import Path
from typing import Any

import pandas as pd

from jaxsl.cli.options import FormatOptions
from jaxsl.cli.sheet import Sheet, fold, is_filled, split_header


def read_workbook(path: Path, options: FormatOptions, keep_empty: bool) -> Sheet:
    titles, title, rows = _values(path, options.sheet)
    source, others = f"{path}, sheet {title!r}", ", ".join(repr(other) for other in titles if other != title)
    advice = f"The workbook also has {others}: choose with --sheet." if others and options.sheet is None else ""
    width, decimal = max(map(len, rows), default=0), options.decimal or "."
    texts = [[_text(value, decimal) for value in row] + [""] * (width - len(row)) for row in rows]
    records = pd.DataFrame(texts, index=range(1, len(rows) + 1), dtype=str).iloc[options.skip_rows or 0 :]
    filled = records.index[is_filled(records)]
    if filled.empty:
        raise ValueError(f"{source} is empty{' after --skip-rows' * bool(options.skip_rows)}. {advice}".strip())
    records = records.loc[filled[0] : filled[-1]] if keep_empty else records.loc[filled]
    header, cells = split_header(source, records, options)
    if (beyond := is_filled(cells.iloc[:, len(header) :])).any():
        row = beyond.idxmax()
        raise ValueError(
            f"{source}, row {row} has a value to the right of the header on row {filled[0]}. Name every column; or, "
            f"if that is a title and the header is on row {row}, add --skip-rows {row - 1}. {advice}".strip()
        )
    return Sheet(source, header, cells.iloc[:, : len(header)], advice=advice)


def _values(path: Path, wanted: str | None) -> tuple[list[str], str, list[tuple[Any, ...]]]:
    """The titles of all sheets, that of the chosen one, and its rows. A formula gives the value saved with it."""
    try:
        import openpyxl
    except ImportError as error:
        raise ValueError(f"{path}: reading a workbook needs openpyxl. Install jaxsl[excel].") from error
    try:
        with (
            warnings.catch_warnings(action="ignore"),  # about styles and charts, which are not read
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book,
        ):
            sheets: dict[str, Any] = {sheet.title: sheet for sheet in book.worksheets}
            if (title := _choose(list(sheets), wanted)) is not None:
                sheets[title].reset_dimensions()  # some programs save a wrong size
                return list(sheets), title, list(sheets[title].iter_rows(values_only=True))
    except Exception as error:  # a damaged workbook raises whatever its zip or XML parser does
        raise ValueError(f"{path} cannot be read as a workbook: {error}. Save it again, as .xlsx or CSV.") from error
    raise ValueError(f"{path} has no sheet {wanted or '1'!r} for --sheet. It has {', '.join(map(repr, sheets))}.")


def _choose(titles: list[str], wanted: str | None) -> str | None:
    """By its title, or else by its number from 1."""
    known = {str(i + 1): title for i, title in enumerate(titles)} | {fold(title): title for title in titles if wanted}
    return known.get(fold(wanted or "1"))


def _text(value: Any, decimal: str) -> str:
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, float):
        return repr(value).replace(".", decimal)
    return "" if value is None else str(value).strip()
