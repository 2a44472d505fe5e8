"""Turns a column of a sheet into numbers or labels, or says which cell is in the way."""

import re
import unicodedata
import warnings
from collections.abc import Collection
from typing import Any, Literal

import numpy as np
import pandas as pd

from jaxsl.cli import spellings
from jaxsl.cli.options import FormatOptions
from jaxsl.cli.sheet import Sheet, fold

Role = Literal["number", "target", "label", "feature", "text"]
"""A label is a number if all in its column are, and a feature is text if none is. A target must be a number."""

_NUMERIC_TYPES = "integer", "floating", "mixed-integer-float", "decimal", "boolean"
_ROWS_SAMPLED = 1000


class Column:
    """One column in use. `values` is called on the rows that remain once the `missing` ones are dealt with.

    Each distinct text is examined once, and `_codes` says which one a row holds. For the role `"text"`, `levels` are
    those of the training rows.
    """

    def __init__(
        self, sheet: Sheet, position: int, options: FormatOptions, role: Role, levels: Collection[str] = ()
    ) -> None:
        self._sheet, self._position, self._options, self._role = sheet, position, options, role
        self._name, cells = sheet.header[position], sheet.cells[position]
        self._type = _stored_type(cells) if sheet.typed else "string"
        self._stored_as_numbers = self._type in _NUMERIC_TYPES and role != "text"
        extra = [fold(text) for text in options.missing or ()]
        marks = [text for text in extra if spellings.reads(text, options.decimal, options.thousands)]
        marks = self._parsed(pd.Series(marks, dtype=str))
        self.is_text, self.is_boolean = False, self._type == "boolean"
        if self._stored_as_numbers:
            self._numbers = cells.to_numpy(float, na_value=np.nan)
            self.missing = np.isnan(self._numbers) | np.isin(self._numbers, marks)
            return

        cells = cells.astype(str).where(cells.notna(), "").str.strip() if sheet.typed else cells
        self._codes, distinct = cells.factorize()
        self._texts = texts = pd.Series(distinct)
        self._is_number = texts.str.fullmatch(spellings.number_pattern(options.decimal, options.thousands)).to_numpy()
        words = texts.mask(self._is_number, "0").str.lower()
        self._doubtful = words.isin(spellings.MISSING_OR_LABEL).to_numpy()
        gap = words.isin(spellings.MISSING).to_numpy()
        if role == "text":
            gap = (gap | self._doubtful) & ~(texts.isin(levels) | words.isin(levels)).to_numpy()
        if extra:  # -999 may be saved as -999.0
            gap = gap | np.isin(self._parsed(texts.where(self._is_number, "nan")), marks)
            gap[~self._is_number] |= texts.loc[~self._is_number].map(fold).isin(extra).to_numpy(bool)
        present = ~gap & ~self._doubtful
        if role == "label":
            self.is_text = sheet.typed or not self._is_number[present].all()
        else:
            self.is_boolean = present.any() and words[present].isin(spellings.BOOLEANS).all()
            no_number = present.any() and not self._is_number[present].any() and not self.is_boolean
            self.is_text = role == "text" or (role == "feature" and no_number)
        self.missing = (gap if self.is_text else ~present)[self._codes]

    def values(self, keep: np.ndarray) -> np.ndarray:
        """Floats or text for the rows in `keep`, with NaN or `None` for a gap."""
        rows = np.flatnonzero(keep & ~self.missing)
        values = np.full(len(keep), None if self.is_text else np.nan, object if self.is_text else float)
        if self._stored_as_numbers:
            values[rows] = self._numbers[rows]
        elif len(rows):
            # The first row of each distinct text speaks for the others.
            codes, firsts = self._codes[rows], rows[~pd.Index(self._codes[rows]).duplicated()]
            by_code = np.empty(len(self._texts), values.dtype)
            by_code[self._codes[firsts]] = (self._as_labels if self.is_text else self._as_numbers)(firsts, rows)
            values[rows] = by_code[codes]
        if not self.is_text and not np.isfinite(values[rows]).all():
            cell = self.cell(row := rows[np.argmin(np.isfinite(values[rows]))])
            raise self.error(row, f"{cell} is not finite. Correct it, or add --missing={cell} --drop-missing.")
        return values[keep]

    def identifiers(self, keep: np.ndarray) -> np.ndarray:
        """Like `values`, but numbers too long for a float to tell apart stay text."""
        values = self.values(keep)
        if values.dtype != object and np.abs(values).max() >= 2**53:
            return self._sheet.cells[self._position][keep].astype(str).to_numpy(object)
        return values

    def refuse_missing(self, remedy: str = "add --drop-missing") -> None:
        if self.missing.any():
            row = np.argmax(self.missing)
            shown = f" ({self.cell(row)!r})" if not self._stored_as_numbers and self.cell(row) else ""
            count = f", one of {self.missing.sum():,} in this column" if self.missing.sum() > 1 else ""
            raise self.error(row, f"the value is missing{shown}{count}. Fill it in, or {remedy}.")

    def cell(self, row: Any) -> Any:
        """Of the row at this position."""
        return self._numbers[row].item() if self._stored_as_numbers else self._texts.iloc[self._codes[row]]

    def error(self, row: Any, message: str) -> ValueError:
        return self._sheet.error(self._sheet.cells.index[row], self._position, message)

    def _as_numbers(self, firsts: np.ndarray, rows: np.ndarray) -> np.ndarray:
        texts = self._texts.iloc[self._codes[firsts]]
        if self.is_boolean:
            return (texts.str.lower() == "true").to_numpy(float)
        if self._sheet.typed:
            raise self.error(rows[0], f"{self.cell(rows[0])!r} is not stored as a number. {self._advice_on_text()}")
        if not (good := self._is_number[self._codes[rows]]).all():
            raise self._not_a_number(rows, good)
        self._refuse_doubtful_points(texts, firsts)
        return self._parsed(texts)

    def _parsed(self, texts: Any) -> np.ndarray:
        if self._options.thousands:
            texts = texts.str.replace(spellings.GROUPING[self._options.thousands], "", regex=True)
        return texts.str.replace(",", ".").str.replace("\N{MINUS SIGN}", "-").to_numpy(object).astype(float)

    def _not_a_number(self, rows: np.ndarray, good: np.ndarray) -> ValueError:
        cell = self.cell(row := rows[np.argmin(good)])
        mixed = ", so the column mixes numbers and text" * bool(good.any())
        as_levels = f" If all are categories, add --categorical {self._name!r}." * (self._role == "feature")
        if readings := spellings.other_readings(cell):
            mixed, advice = "", f"If the file writes numbers so, use {', or else '.join(readings)}."
        elif self._options.headerless and row == 0 and good[1:].all() and good.any():
            advice = "If this row is a header, leave out --no-header, or pass over it with --skip-rows."
        elif spellings.is_measurement(cell) and not re.fullmatch(r"[-+]?inf(inity)?", cell.lower()):
            kind = "a date or a time as a number, such as a count of days" if spellings.is_date(cell) else "amounts"
            bare = "" if spellings.is_date(cell) else " as plain numbers, with no unit, currency or percent sign"
            advice = f"Write {kind}{bare}. {self._advice_on_text()}{as_levels}"
        elif 0 < good.mean() < 0.5:
            number = rows[np.argmax(good)]
            where = f"{self._sheet.unit} {self._sheet.cells.index[number]}"
            advice = f"It has {self.cell(number)!r} on {where}. {self._advice_on_text()}{as_levels}"
        elif good.any() or spellings.is_measurement(cell):
            advice = f"Correct it; or, if it marks a gap, add --missing={cell!r} --drop-missing.{as_levels}"
        else:
            advice = self._advice_on_text()
        return self.error(row, f"{cell!r} is not a number{mixed}. {advice}")

    def _advice_on_text(self) -> str:
        if self._role == "target":
            return "If these are class labels, choose a classifier: --model logistic, or add --task classification."
        if self._role == "feature":
            return f"To leave the column out, use --ignore {self._name!r} or --features."
        return "This column must hold numbers."

    def _refuse_doubtful_points(self, texts: Any, firsts: np.ndarray) -> None:
        """A column of values like 3.504 and 980 may be whole numbers, unless the file shows that points are decimal."""
        grouped = r"[-+]?[1-9][0-9]{0,2}(?:\.[0-9]{3})+"
        if self._options.decimal or not self._sheet.sep or not (doubtful := texts.str.fullmatch(grouped)).any():
            return
        if not (doubtful | texts.str.fullmatch(r"[-+]?[0-9]{1,3}")).all():
            return
        columns = [column.str for _, column in self._sheet.cells.items()]
        if self._sheet.sep == "," and not any(cells.fullmatch(r"[-+]?[0-9.]+,[0-9]+").any() for cells in columns):
            return
        if not any((cells.fullmatch(r"[-+]?[0-9]*\.[0-9]+") & ~cells.fullmatch(grouped)).any() for cells in columns):
            cell = self.cell(row := firsts[np.argmax(doubtful.to_numpy())])
            raise self.error(
                row,
                f"{cell!r} may be a decimal, or {cell.replace('.', '')}. "
                "Say which, with --decimal '.' or with --decimal ',' --thousands '.'",
            )

    def _as_labels(self, firsts: np.ndarray, rows: np.ndarray) -> list[str]:
        if self._role == "feature":
            self._refuse_as_levels(len(firsts), rows)
        labels = [unicodedata.normalize("NFC", text) for text in self._texts.iloc[self._codes[firsts]].tolist()]
        if self._role != "text":
            self._check_spellings(labels, firsts, rows)
        # Merged labels are spelt alike in a test file, whichever comes first there.
        return list(map(spellings.label_key, labels)) if self._options.merge_labels else labels

    def _refuse_as_levels(self, count: int, rows: np.ndarray) -> None:
        """Text that nobody called categorical must not become dummy columns if it is something else."""
        from jaxsl.models.steps import nearly_all

        first = self.cell(rows[0])
        if self._sheet.ambiguous:
            raise self.error(rows[0], f"{first!r} is not a number.")
        sample = rows[~self._doubtful[self._codes[rows]]][:_ROWS_SAMPLED]
        measured = np.array([spellings.is_measurement(text) for text in self._texts.iloc[self._codes[sample]]], bool)
        if 2 * measured.sum() > len(sample):
            raise self._not_a_number(sample[measured], np.zeros(measured.sum(), bool))
        if self._type != "string":
            raise self.error(rows[0], f"{first!r} is neither a number nor text. {self._advice_on_text()}")
        if nearly_all(count, len(rows)):
            raise self.error(
                rows[0],
                f"{first!r} is not a number, and nearly every row has a level of its own ({count:,} in {len(rows):,} "
                f"complete rows), so nothing can be learnt from it. {self._advice_on_text()}",
            )

    def _check_spellings(self, labels: list[str], firsts: np.ndarray, rows: np.ndarray) -> None:
        kind, places = "level" if self._role == "feature" else "class", self._sheet.cells.index
        seen: dict[str, tuple[Any, str]] = {}
        for row, label in zip(firsts, labels, strict=True):
            other_row, other = seen.setdefault(spellings.label_key(label), (row, label))
            if other != label and not self._options.merge_labels:
                raise self.error(
                    row,
                    f"{label!r} differs only by case or spaces from {other!r} "
                    f"({self._sheet.unit} {places[other_row]}). If they are one {kind}, add --merge-labels.",
                )
        mostly_numbers = self._is_number[self._codes[rows]].mean() > 0.5
        alike: dict[str, str] = {}
        for row, label in seen.values():
            if self._role == "feature" and (other := alike.setdefault(spellings.rough_key(label), label)) != label:
                warnings.warn(
                    f"{self._sheet.place(places[row], self._position)}: {label!r} and {other!r} are taken as two "
                    "levels. If they are one, spell them alike.",
                    stacklevel=2,
                )
            if self._doubtful[code := self._codes[row]] or (mostly_numbers and not self._is_number[code]):
                warnings.warn(
                    f"{self._sheet.place(places[row], self._position)}: {label!r} is taken as a {kind}. "
                    f"If it marks a gap, add --missing={label!r} --drop-missing{' or --impute' * (kind == 'level')}.",
                    stacklevel=2,
                )


def _stored_type(cells: Any) -> str:
    is_plain = isinstance(cells.dtype, np.dtype) and cells.dtype.kind in "biuf"
    return pd.api.types.infer_dtype(cells if is_plain else cells.astype(object).dropna())
