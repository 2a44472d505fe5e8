"""Reads a file in the format that its ending names: Parquet, an Excel workbook, or else delimited text."""

from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from jaxsl.cli.delimited import read_delimited
from jaxsl.cli.options import FormatOptions, given, refuse
from jaxsl.cli.sheet import Sheet
from jaxsl.cli.spellings import check_marks
from jaxsl.cli.workbook import read_workbook

_TEXT, _PARQUET, _WORKBOOK = "a text file", "a Parquet file", "a workbook"
_FORMATS = {".parquet": _PARQUET, ".pq": _PARQUET, ".xlsx": _WORKBOOK, ".xlsm": _WORKBOOK}
_UNREADABLE = ".xls", ".xlsb", ".ods", ".gz", ".zip", ".bz2", ".xz", ".npz"
_OF_TEXT_CELLS = "decimal", "thousands", "skip_rows", "no_header", "names"
_OPTIONS = {_TEXT: ("sep", "encoding", *_OF_TEXT_CELLS), _WORKBOOK: ("sheet", *_OF_TEXT_CELLS), _PARQUET: ()}


def check_format(options: FormatOptions, paths: Iterable[Path]) -> None:
    """Refuse an option that is malformed, or that none of these files takes."""
    formats = sorted(set(map(_format, paths)))
    unused = {name for names in _OPTIONS.values() for name in names}.difference(*map(_OPTIONS.__getitem__, formats))
    refuse([name for name in given(options) if name in unused], f"on {' or '.join(formats)}")
    if (options.skip_rows or 0) < 0:
        raise ValueError(f"--skip-rows must be 0 or more, got {options.skip_rows}.")
    check_marks(options)


def read_sheet(path: Path, options: FormatOptions, keep_empty: bool = False) -> Sheet:
    """Blank lines are left out. So are rows of empty cells, unless `keep_empty`."""
    if not path.exists():
        raise ValueError(f"{path}: no such file.")
    if path.suffix.lower() in _UNREADABLE:
        raise ValueError(
            f"{path}: only text such as CSV, Parquet and .xlsx can be read. Unpack it, or save it as one of these."
        )
    if _format(path) == _PARQUET:
        sheet = _read_parquet(path)
    else:
        sheet = (read_workbook if _format(path) == _WORKBOOK else read_delimited)(path, options, keep_empty)
    if sheet.cells.empty:
        raise ValueError(f"{sheet.source} has a header, but no rows.")
    return sheet


def _format(path: Path) -> str:
    return _FORMATS.get(path.suffix.lower(), _TEXT)


def _read_parquet(path: Path) -> Sheet:
    try:
        frame = pd.read_parquet(path)
    except ImportError as error:
        raise ValueError(f"{path}: reading Parquet needs pyarrow. Install jaxsl[parquet].") from error
    except (ValueError, OSError) as error:
        raise ValueError(f"{path} cannot be read as Parquet: {error}") from error
    cells = frame.set_axis(range(frame.shape[1]), axis=1).set_axis(range(1, len(frame) + 1))
    return Sheet(str(path), [str(name).strip() for name in frame.columns], cells, typed=True)
