"""Reads the rows that a saved fit is to predict, and codes their text as the fit's training rows were coded."""

import unicodedata
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxsl.base.categories import levels_by_column
from jaxsl.base.model import tags_of
from jaxsl.cli.cells import Column, label_key
from jaxsl.cli.dataset import open_table
from jaxsl.cli.options import FormatOptions
from jaxsl.cli.tables import Sheet, refuse_unused_options, some
from jaxsl.studies.fits.result import Fit


def read_new_rows(
    fit: Fit, path: Path, options: FormatOptions, keep: list[str] | None = None
) -> tuple[np.ndarray, np.ndarray, Any]:
    """The inputs of `fit._on_codes`, which rows can be predicted, and the columns in `keep` as they are written."""
    refuse_unused_options(options, [path])
    options = replace(
        options,
        missing=[*fit.notation.get("missing", ()), *(options.missing or ())],
        merge_labels=options.merge_labels or fit.notation.get("merge_labels"),
    )
    model, names = fit.chosen_model(), [str(name).strip() for name in fit.schema.names or ()]
    takes_missing, allowed = tags_of(model).allows_missing, levels_by_column(model)
    with open_table(path, options, names) as sheet:
        filled = sheet.without_empty_rows()
        if not (takes_missing or options.drop_missing) and 0 < len(filled.cells) < len(sheet.cells):
            empty, sheet = sheet.cells.index.difference(filled.cells.index), filled
            warnings.warn(
                f"{sheet.source}: passed over {len(empty):,} empty row(s), the first on {sheet.line(empty[0])}. "
                "To give each an empty prediction, add --drop-missing.",
                stacklevel=2,
            )
        kept = sheet.find_all(keep, "--keep")
        codes = [_codes(fit.schema.texts(j), options) for j in range(fit.schema.width)]
        positions = _positions(sheet, names, len(codes), options)
        sheet = replace(sheet, numeric=tuple(j for j, levels in zip(positions, codes, strict=True) if not levels))
        columns = [
            Column(sheet, position, options, "text" if levels else "number", list(levels), fit.notation)
            for position, levels in zip(positions, codes, strict=True)
        ]

        lacking = pd.concat([column.missing for column in columns], axis=1).any(axis=1)
        usable = ~(lacking & bool(options.drop_missing))
        x = np.full((len(usable), len(columns)), np.nan)
        for j, column in enumerate(columns):
            values = column.values(usable)
            x[usable, j] = pd.Series(values).map(codes[j]).to_numpy(float) if codes[j] else values
            unknown = ~np.isin(x[:, j], allowed[j]) if j in allowed else np.isnan(x[:, j])
            if (unknown := usable & ~column.missing & unknown).any():
                raise _new_level(column, unknown.idxmax(), list(codes[j] or allowed[j]))
        for column in [] if takes_missing or options.drop_missing else columns:
            column.refuse_missing("add --drop-missing to leave its prediction empty, or fit again with --impute")
    if not usable.any():
        raise ValueError(f"{sheet.source}: every row lacks a value. Fill them in, or fit again with --impute.")
    if not usable.all():
        count = f"{lacking.sum():,} of {len(usable):,} rows lack a value"
        warnings.warn(f"{sheet.source}: {count}, and their predictions are left empty.", stacklevel=2)
    return x, usable.to_numpy(), sheet.cells[kept].set_axis([sheet.header[j] for j in kept], axis=1)


def _codes(levels: tuple[Any, ...] | None, options: FormatOptions) -> dict[str, int]:
    """Each level as `Column` would read it, with its code. Empty for a column of numbers."""
    texts = [unicodedata.normalize("NFC", str(level)).strip() for level in levels or ()]
    codes = {label_key(text) if options.merge_labels else text: code for code, text in enumerate(texts)}
    if len(codes) < len(texts):
        alike = "case or spaces, so --merge-labels" if options.merge_labels else "the spaces around them, so a file"
        raise ValueError(f"Some of the fit's levels differ only by {alike} cannot tell them apart: {levels!r:.200}.")
    return codes


def _positions(sheet: Sheet, names: list[str], width: int, options: FormatOptions) -> list[int]:
    if names:  # which in Python may differ only by case
        exact = {name: sheet.header.index(name) for name in names if sheet.header.count(name) == 1}
        return [exact[name] if name in exact else sheet.find(name, "the fit") for name in names]
    if len(sheet.header) != width:
        raise ValueError(
            f"{sheet.source} has {len(sheet.header)} column(s). The fit's columns have no names, so the file must "
            f"hold just those {width}, in their order."
        )
    if not options.headerless:
        sheet.refuse_missing_header("")
    return list(range(width))


def _new_level(column: Column, row: int, levels: list[Any]) -> ValueError:
    cell = str(column.cells[row])
    remedy = f"Correct it; or, to take it as a missing value, add --missing={cell!r}."
    if label_key(cell) in {label_key(str(level)) for level in levels}:
        remedy = "If case and spaces do not count, add --merge-labels."
    return column.error(row, f"{cell!r} is a new level. The fit knows {some(levels)}. {remedy}")
