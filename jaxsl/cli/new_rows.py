"""Reads the rows that a saved fit is to predict, and codes their text as the fit's training rows were coded."""

import dataclasses
import unicodedata
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxsl.cli.cells import Column
from jaxsl.cli.columns import find_column, refuse_missing_header
from jaxsl.cli.formats import check_format, read_sheet
from jaxsl.cli.options import FormatOptions
from jaxsl.cli.sheet import Sheet, advising, is_filled
from jaxsl.cli.spellings import label_key
from jaxsl.core.data import Schema
from jaxsl.models import traits
from jaxsl.studies.fits.result import Fit

_LEVELS_SHOWN = 12


def read_new_rows(fit: Fit, path: Path, options: FormatOptions) -> tuple[np.ndarray, np.ndarray]:
    """The inputs of `fit.on_codes`, and which rows can be predicted."""
    check_format(options, [path])
    model, schema = fit.chosen_model(), fit.schema
    takes_gaps = traits.takes_gaps(model)
    sheet = read_sheet(path, options, keep_empty=True)
    if not (takes_gaps or options.drop_missing or sheet.typed):
        sheet = _without_empty_rows(sheet)
    with advising(sheet.advice):
        codes = [_codes(schema.texts(j), options) for j in range(schema.width)]
        columns = [
            Column(sheet, position, options, "text" if levels else "number", list(levels))
            for position, levels in zip(_positions(sheet, schema, options), codes, strict=True)
        ]
        usable = np.ones(len(sheet.cells), bool)
        if options.drop_missing:
            usable = ~np.any([column.missing for column in columns], axis=0)
        x, allowed = np.full((len(usable), schema.width), np.nan), traits.levels_by_column(model)
        for j, column in enumerate(columns):
            values = column.values(usable)
            x[usable, j] = pd.Series(values).map(codes[j]).to_numpy(float) if codes[j] else values
            unknown = ~np.isin(x[:, j], allowed[j]) if j in allowed else np.isnan(x[:, j])
            if (unknown := unknown & usable & ~column.missing).any():
                raise _new_level(column, np.argmax(unknown), list(codes[j] or allowed[j]))
        if not takes_gaps and not options.drop_missing:
            for column in columns:
                column.refuse_missing("add --drop-missing to leave its prediction empty, or fit again with --impute")
    if not usable.any():
        raise ValueError(f"{sheet.source}: every row lacks a value. Fill them in, or fit again with --impute.")
    if not usable.all():
        lacking = f"{(~usable).sum():,} of {len(usable):,} rows lack a value"
        warnings.warn(f"{sheet.source}: {lacking}, and their predictions are left empty.", stacklevel=2)
    return x, usable


def _without_empty_rows(sheet: Sheet) -> Sheet:
    if (filled := is_filled(sheet.cells)).all() or not filled.any():
        return sheet
    warnings.warn(
        f"{sheet.source}: passed over {(~filled).sum():,} empty row(s), the first on {sheet.unit} {filled.idxmin()}. "
        "To give each an empty prediction, add --drop-missing.",
        stacklevel=2,
    )
    return dataclasses.replace(sheet, cells=sheet.cells[filled])


def _codes(levels: tuple[Any, ...] | None, options: FormatOptions) -> dict[str, int]:
    """Each level as `Column` would read it, with its code. Empty for a column of numbers."""
    texts = [unicodedata.normalize("NFC", str(level)).strip() for level in levels or ()]
    codes = {label_key(text) if options.merge_labels else text: code for code, text in enumerate(texts)}
    if len(codes) < len(texts):
        alike = "case or spaces, so --merge-labels" if options.merge_labels else "the spaces around them, so a file"
        raise ValueError(f"Some of the fit's levels differ only by {alike} cannot tell them apart: {levels!r:.200}.")
    return codes


def _positions(sheet: Sheet, schema: Schema, options: FormatOptions) -> list[int]:
    if schema.names is not None:
        names = [str(name).strip() for name in schema.names]
        exact = {name: sheet.header.index(name) for name in names if sheet.header.count(name) == 1}
        return [exact[name] if name in exact else find_column(sheet, name, "the fit") for name in names]
    if len(sheet.header) != schema.width:
        raise ValueError(
            f"{sheet.source} has {len(sheet.header)} column(s). The fit's columns have no names, so the file must "
            f"hold just those {schema.width}, in their order."
        )
    if not options.headerless:
        refuse_missing_header(sheet, "")
    return list(range(schema.width))


def _new_level(column: Column, row: Any, levels: list[Any]) -> ValueError:
    cell, shown = column.cell(row), ", ".join(map(repr, levels[:_LEVELS_SHOWN]))
    remedy = f"Correct it; or, to take it as a gap, add --missing={cell!r}."
    if label_key(str(cell)) in {label_key(str(level)) for level in levels}:
        remedy = "If case and spaces do not count, add --merge-labels."
    more = f" and {len(levels) - _LEVELS_SHOWN:,} more" * (len(levels) > _LEVELS_SHOWN)
    return column.error(row, f"{cell!r} is a new level. The fit knows {shown}{more}. {remedy}")
