"""Turns a column of a sheet into numbers or labels, or says which cell is in the way."""

import re
import warnings
from typing import Any

import numpy as np
import pandas as pd

from jaxsl.cli.options import DataOptions
from jaxsl.cli.sheet import Sheet, fold

_MISSING = "", "?", "n/a", "#n/a", "nan", "<na>"
_MISSING_OR_LABEL = "na", "n.a.", "none", "null", "missing", "-", "--", ".", "\N{EN DASH}", "\N{EM DASH}"
_GROUPING = {
    ",": ",",
    ".": r"\.",
    " ": "[ \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}]",
    "'": "['\N{RIGHT SINGLE QUOTATION MARK}]",
}


def check_marks(options: DataOptions) -> None:
    if options.decimal not in (None, ".", ","):
        raise ValueError(f"--decimal must be '.' or ',', got {options.decimal!r}.")
    if options.thousands not in (None, *_GROUPING):
        raise ValueError(f"--thousands must be one of {', '.join(map(repr, _GROUPING))}; got {options.thousands!r}.")
    if options.thousands == (options.decimal or "."):
        raise ValueError(f"--thousands {options.thousands} is also the decimal mark. Give the other one to --decimal.")


def number_pattern(decimal: str | None, thousands: str | None) -> str:
    """Digits are grouped in threes or not at all, so that 1,5 is never read as 15."""
    whole = "[0-9]+" + (f"|[1-9][0-9]{{0,2}}(?:{_GROUPING[thousands]}[0-9]{{3}})+" if thousands else "")
    mark = re.escape(decimal or ".")
    return f"[-+\N{MINUS SIGN}]?(?:(?:{whole})(?:{mark}[0-9]*)?|{mark}[0-9]+)(?:[eE][-+]?[0-9]+)?"


class Column:
    """One column in use. `values` is called on the rows that remain once the `missing` ones are dealt with."""

    def __init__(self, sheet: Sheet, position: int, options: DataOptions, labels: bool) -> None:
        self._sheet, self._position, self._options, self._labels = sheet, position, options, labels
        cells = sheet.cells[position]
        kind = "string" if sheet.sep else pd.api.types.infer_dtype(cells.astype(object).dropna())
        self._typed = kind in ("integer", "floating", "mixed-integer-float", "decimal", "boolean")
        extra = [fold(text) for text in options.missing or ()]
        codes = self._parsed(
            pd.Series([text for text in extra if _reads(text, options.decimal, options.thousands)], dtype=str)
        )
        if self._typed:
            self._cells = cells.astype(object).where(cells.notna(), np.nan).astype(float)
            self.missing = self._cells.isna() | self._cells.isin(codes)
            return
        self._cells = cells if sheet.sep else cells.astype(str).where(cells.notna(), "").str.strip()
        lower = self._cells.str.lower()
        self._is_number = self._cells.str.fullmatch(number_pattern(options.decimal, options.thousands))
        self._doubtful = lower.isin(_MISSING_OR_LABEL)
        self.missing = lower.isin(_MISSING)
        if extra:  # -999 may be saved as -999.0
            numbers = pd.Series(self._parsed(self._cells.where(self._is_number, "nan")), self._cells.index)
            self.missing |= self._cells.map(fold).isin(extra) | numbers.isin(codes)
        self._numeric = bool(sheet.sep) and (self._is_number | self._doubtful | self.missing).all()
        if self._numeric or not labels:
            self.missing |= self._doubtful

    def refuse_missing(self) -> None:
        if self.missing.any():
            row = self.missing.idxmax()
            shown = f" ({self._cells[row]!r})" if not self._typed and self._cells[row] else ""
            count = f", one of {self.missing.sum():,} in this column" if self.missing.sum() > 1 else ""
            raise self.error(row, f"the value is missing{shown}{count}. Fill it in, or add --drop-missing.")

    def values(self, keep: Any) -> np.ndarray:
        cells = self._cells[keep]
        if self._labels and not self._typed and not self._numeric:
            return self._as_labels(cells)
        numbers = cells.to_numpy() if self._typed else self._as_numbers(cells)
        if not np.isfinite(numbers).all():
            row = cells.index[np.argmin(np.isfinite(numbers))]
            raise self.error(
                row, f"{cells[row]} is not finite. Correct it, or add --missing={cells[row]} --drop-missing."
            )
        return numbers

    def identifiers(self, keep: Any) -> np.ndarray:
        """Like `values`, but numbers too long for a float to tell apart stay text."""
        values = self.values(keep)
        if values.dtype != object and np.abs(values).max() >= 2**53:
            return self._sheet.cells[self._position][keep].astype(str).to_numpy(object)
        return values

    def error(self, row: Any, message: str) -> ValueError:
        return self._sheet.error(row, self._position, message)

    def _as_numbers(self, cells: Any) -> np.ndarray:
        if not self._sheet.sep:
            raise self.error(cells.index[0], f"{cells.iloc[0]!r} is not stored as a number. {self._advice_on_text()}")
        if not (good := self._is_number[cells.index]).all():
            row = good.idxmin()
            raise self.error(row, f"{cells[row]!r} is not a number. {self._advice(cells[row], good.any())}")
        self._refuse_doubtful_points(cells)
        return self._parsed(cells)

    def _parsed(self, cells: Any) -> np.ndarray:
        if self._options.thousands:
            cells = cells.str.replace(_GROUPING[self._options.thousands], "", regex=True)
        return cells.str.replace(",", ".").str.replace("\N{MINUS SIGN}", "-").to_numpy(object).astype(float)

    def _advice(self, cell: str, others_are_numbers: bool) -> str:
        readings = [
            f"--decimal {decimal!r}" + (f" --thousands {thousands!r}" if thousands else "")
            for decimal in ".,"
            for thousands in [t for t in (None, *_GROUPING) if t != decimal and _reads(cell, decimal, t)][:1]
        ]
        if readings:
            return f"If the file writes numbers so, use {', or else '.join(readings)}."
        if others_are_numbers or re.fullmatch(r"[-+]?inf(inity)?", cell.lower()):
            return f"Correct it; or, if it marks a gap, add --missing={cell!r} --drop-missing."
        return self._advice_on_text()

    def _advice_on_text(self) -> str:
        name = self._sheet.header[self._position]
        if fold(name) == fold(self._options.target or ""):
            return "If these are class labels, choose a classifier: --model logistic, or mlp --task classification."
        return f"Leave the column out with --ignore {name!r} or --features; or, for naive-bayes, use --categorical."

    def _refuse_doubtful_points(self, cells: Any) -> None:
        """A column of values like 3.504 and 980 may be whole numbers, unless the file shows that points are decimal."""
        grouped = r"[-+]?[1-9][0-9]{0,2}(?:\.[0-9]{3})+"
        if self._options.decimal or not (doubtful := cells.str.fullmatch(grouped)).any():
            return
        if not (doubtful | cells.str.fullmatch(r"[-+]?[0-9]{1,3}")).all():
            return
        everything = pd.Series(self._sheet.cells.to_numpy().ravel())
        points = everything.str.fullmatch(r"[-+]?[0-9]*\.[0-9]+") & ~everything.str.fullmatch(grouped)
        commas = self._sheet.sep != "," or everything.str.fullmatch(r"[-+]?[0-9.]+,[0-9]+").any()
        if commas and not points.any():
            cell = cells[row := doubtful.idxmax()]
            raise self.error(
                row,
                f"{cell!r} may be a decimal, or {cell.replace('.', '')}. "
                "Say which, with --decimal '.' or with --decimal ',' --thousands '.'",
            )

    def _as_labels(self, cells: Any) -> np.ndarray:
        cells = cells.str.normalize("NFC")
        first: dict[str, tuple[Any, str]] = {}
        for row, label in cells.drop_duplicates().items():
            other_row, other = first.setdefault(_label_key(label), (row, label))
            if other != label and not self._options.merge_labels:
                raise self.error(
                    row,
                    f"{label!r} differs only by case or spaces from {other!r} "
                    f"({self._sheet.unit} {other_row}). If they are one class, add --merge-labels.",
                )
        numbers = self._is_number[cells.index]
        for row, label in first.values():
            if self._doubtful[row] or (not numbers[row] and numbers.mean() > 0.5):
                warnings.warn(
                    f"{self._sheet.place(row, self._position)}: {label!r} is taken as a class. "
                    f"If it marks a gap, add --missing={label!r} --drop-missing.",
                    stacklevel=2,
                )
        if self._options.merge_labels:  # the same spelling in a test file, whichever comes first there
            cells = cells.map({label: _label_key(label) for label in cells.unique()})
        return cells.to_numpy(object)


def _reads(cell: str, decimal: str | None, thousands: str | None) -> bool:
    return bool(re.fullmatch(number_pattern(decimal, thousands), cell))


def _label_key(label: str) -> str:
    return fold(label).replace(" ", "")
