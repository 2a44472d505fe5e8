"""Reads a text file whose fields are divided by commas, semicolons, tabs, or what `--sep` names."""

import itertools
import warnings
from pathlib import Path
from typing import Any

from jaxsl.cli import separators
from jaxsl.cli.options import DataOptions, FormatOptions
from jaxsl.cli.records import Lines, TooManyFields
from jaxsl.cli.sheet import Sheet, advising, fold, is_filled, split_header, stripped

_LINES_SAMPLED = 20


def read_delimited(path: Path, options: FormatOptions, keep_empty: bool) -> Sheet:
    named = None if options.sep is None else separators.named_separator(options.sep)
    lines, skip = _text(path, options.encoding or "utf-8").split("\n"), options.skip_rows or 0
    blank = str.maketrans("", "", '"' + (",;" if named is None else "" if named == separators.WHITESPACE else named))
    filled = (i for i in range(skip, len(lines)) if lines[i].translate(blank).strip())
    if not (first := list(itertools.islice(filled, _LINES_SAMPLED))):
        raise ValueError(f"{path} is empty{f' after --skip-rows {skip}' if skip else ''}.")

    sample, usual = [lines[i] for i in first], separators.usual_separator(path)
    found = [named] if named else separators.sniff(sample) or [usual]
    if not named and usual not in found and _names_the_target(sample[0].split(usual), options):
        found = [usual, *found]  # ragged rows hid it from the sniffer
    ambiguous = len(found) > 1
    # A header lets the usual separator be tried, since a wrong one gives none of the names that the user asks for.
    if ambiguous and (options.headerless or usual not in found):
        raise ValueError(f"{path}, line {first[0] + 1}: {separators.ambiguity(found)}")
    sep = usual if ambiguous else found[0]
    advice = separators.ambiguity(found) if ambiguous else ""
    advice = advice or ("" if sep == separators.WHITESPACE else separators.whitespace_hint(sample, sep))
    with advising(advice):
        header, cells = _table(Lines(path, lines, first[0], sep), options, keep_empty)
    return Sheet(str(path), header, cells, sep, ambiguous=ambiguous, advice=advice)


def _names_the_target(fields: list[str], options: FormatOptions) -> bool:
    target = options.target if isinstance(options, DataOptions) and not options.headerless else None
    return target is not None and fold(target) in [fold(field.strip('" ')) for field in fields]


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


def _table(lines: Lines, options: FormatOptions, keep_empty: bool) -> tuple[list[str], Any]:
    """The header, and the cells below it."""
    try:
        records, row_names = lines.records(), False
    except TooManyFields:
        if options.headerless or (longer := _one_field_longer(lines)) is None:
            raise
        records = longer
        row_names = bool((records.iloc[:, -1].str.strip() != "").any())  # if not, every row ends in a separator
        if row_names and not records[0][1:][is_filled(stripped(records[1:]))].is_unique:
            raise

    header, cells = split_header(str(lines.path), stripped(records), options)
    filled = is_filled(cells).to_numpy(copy=True)
    if keep_empty:
        filled[~filled] = [bool(lines.lines[line - 1].strip(" ")) for line in cells.index[~filled]]
    cells, width = cells if filled.all() else cells[filled], len(header)
    if row_names:
        cells = _without_row_names(lines, cells)
    if (beyond := is_filled(cells.iloc[:, width:])).any():
        raise lines.too_many_fields(beyond.idxmax(), width)

    # pandas fills a short row at its end, although the lost field may be any of them.
    fields = lines.count_fields(records.loc[cells.index[cells[max(width, 1) - 1] == ""]])
    if not (short := fields[fields < width]).empty:
        if not options.drop_missing:
            raise ValueError(
                f"{lines.path}, line {short.index[0]} has {short.iloc[0]} field(s), but the table has {width} columns. "
                "Correct or remove it, or add --drop-missing."
            )
        cells = cells.copy()
        cells.loc[short.index] = ""
    return header, cells.iloc[:, :width]


def _one_field_longer(lines: Lines) -> Any:
    """The records, if every row has exactly one field more than a header of several names. Otherwise `None`."""
    try:
        records = lines.records(unnamed=1)
    except TooManyFields:
        return None
    rows = records.iloc[1:]
    doubtful = rows[rows.iloc[:, -1] == ""]
    fields = lines.count_fields(doubtful[is_filled(stripped(doubtful))])
    is_title = records.shape[1] == 2 and not lines.lines[lines.top].startswith('"')
    return None if is_title or (fields < records.shape[1]).any() else records


def _without_row_names(lines: Lines, cells: Any) -> Any:
    """The cells as R's `read.table` takes them: the first of each row is its name, and `NA` is a gap."""
    if not lines.lines[cells.index[0] - 1].lstrip().startswith('"'):
        warnings.warn(
            f"{lines.path}: every row has one field more than the header, so the first is taken as the row's name, as "
            "R does. If it is data, add its name to the header.",
            stacklevel=2,
        )
    cells = cells.iloc[:, 1:].set_axis(range(cells.shape[1] - 1), axis=1)
    return cells.mask(cells == "NA", "")
