"""Turns a column of a sheet into numbers or labels, or says which cell is in the way."""

import re
import unicodedata
import warnings
from collections.abc import Collection, Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd

from jaxsl.cli.notation import UNITS, is_number, parse, proven_marks
from jaxsl.cli.options import FormatOptions
from jaxsl.cli.tables import Sheet, fold
from jaxsl.data.reading import nearly_all

Role = Literal["number", "target", "label", "feature", "text"]
"""A label is a number if all in its column are, and a feature is text if none is. A target must be a number."""

SAY_WHICH = "Say which is the decimal mark, with --decimal '.' or --decimal ','."
_MISSING = "", "?", "n/a", "#n/a", "nan", "<na>"
_MISSING_OR_LABEL = "na", "n.a.", "none", "null", "missing", "-", "--", ".", "\N{EN DASH}", "\N{EM DASH}"
_NUMERIC_TYPES = "integer", "floating", "mixed-integer-float", "decimal", "boolean"

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}([ t,].*)?|\d{4}[-/](0[1-9]|1[0-2])|\d{1,2}/\d{4}|\d+:\d\d.*"
    rf"|([a-z]+,? )?(\d{{1,4}}(st|nd|rd|th|\.)?[- /]?{_MONTH}([- /,]+\d.*)?|{_MONTH}[- /]\d.*)"
)
_CURRENCY = r"(usd|eur|gbp|chf|jpy|cny|inr|cad|aud|sek|nok|dkk|pln|brl|kr|rs|fr)\.?|[a-z]{1,2}\$"
# A sign or a currency, digits, and a unit, as in 3.5 kg. Ranks (2nd) and bands (18-25, <5, 65+) are levels.
_AMOUNT = re.compile(
    rf"(?!\d+(st|nd|rd|th)\b)({_CURRENCY})?[^\w<>≤≥#]{{0,4}}"
    r"\d[\d.,'\N{RIGHT SINGLE QUOTATION MARK} _/]*([ed][-+]?\d+)? ?([^\d+]{1,12}[23]?)?|[-+]?inf(inity)?"
)


def label_key(label: str) -> str:
    """What labels share if they differ only by case or spaces."""
    return fold(label).replace(" ", "")


def read_numbers(texts: Any, sheet: Sheet, options: FormatOptions, learnt: str | None = None) -> tuple[Any, str, Any]:
    """A column's numbers, the decimal mark that reads most of them, and the rows in doubt if two do equally well."""
    marks = options.decimal or ".,".replace(options.thousands or " ", "")
    if not (options.decimal or sheet.sep) and texts.str.contains(".", regex=False).any():
        marks = "."  # a workbook's own numbers are written so
    elif len(marks) > 1:  # the first rows nearly always settle it, which spares the second reading
        marks = "".join(sorted(proven_marks(texts.head(100)), reverse=True)) or marks
    readings = {mark: parse(texts, mark, options.thousands) for mark in marks}
    best, other = (max(order, key=lambda mark: readings[mark].count()) for order in (marks, marks[::-1]))
    doubtful = texts.index[(readings[best] - readings[other]).abs() > 0]
    if doubtful.empty:
        return readings[best], best, doubtful

    # 1.000 is a number under both marks, and so is 1,000. The training rows or the other columns may say which.
    proven = sheet.decimal_marks | ({learnt} if learnt else set())
    # Points are decimal in a file with commas between its fields, and beside a long number that has no groups.
    between_commas = sheet.sep == "," and (len(sheet.header) > 1 or not learnt)
    if "." in texts[doubtful[0]] and (between_commas or (not learnt and readings["."].abs().max() >= 1000)):
        proven = {"."} if "." in proven and learnt != "," else {".", *proven}
    if len(proven) == 1:
        best, doubtful = proven.pop(), doubtful[:0]
    return readings[best], best, doubtful


class Column:
    """One column in use. `values` is called on the rows that remain once the `missing` ones are dealt with.

    For a test file or new rows, `levels` and `learnt` are the levels and the notation of the training rows.
    """

    cells: Any  # each is a series, indexed by line
    numbers: Any  # NaN where a cell holds none
    missing: Any

    def __init__(
        self,
        sheet: Sheet,
        position: int,
        options: FormatOptions,
        role: Role,
        levels: Collection[str] = (),
        learnt: Mapping[str, Any] | None = None,
    ) -> None:
        self._sheet, self._options, self._role, self._learnt = sheet, options, role, learnt
        self.name, cells = sheet.header[position], sheet.cells[position]
        stored = pd.api.types.infer_dtype(cells.dropna().to_numpy()) if sheet.typed else "string"
        stored_as_text = sheet.typed and stored == "string"  # unlike numbers of which Stata names a few
        self._is_category = stored_as_text and cells.dtype == "category"
        self.is_boolean, self.is_text, self._doubtful = stored == "boolean", False, cells.index[:0]
        self.decimal, self.unit, learnt_decimal = ".", "", (learnt or {}).get("decimal")
        if stored in _NUMERIC_TYPES and role != "text":
            self.cells = self.numbers = pd.Series(cells.to_numpy(float, na_value=np.nan), cells.index)
            self.missing = self.numbers.isna() | self._is_listed_as_missing(learnt_decimal or ".")
            return

        # First the cells that are missing, since they must not decide what the others are.
        self.cells = cells = cells.astype(str).where(cells.notna(), "").str.strip() if sheet.typed else cells
        words = cells.str.lower()
        missing, maybe_missing = words.isin(_MISSING), words.isin(_MISSING_OR_LABEL)
        if role == "text":
            missing = (missing | maybe_missing) & ~(cells.isin(levels) | words.isin(levels))
        if listed := set(map(fold, options.missing or ())):
            others = cells[~is_number(cells, options.decimal or ".", "")].unique()  # numbers are compared below
            missing |= cells.isin([*listed, *(cell for cell in others if fold(cell) in listed)])
        texts = cells.mask(missing, "")
        self.numbers, self.decimal, self._doubtful = read_numbers(texts, sheet, options, learnt_decimal)
        missing |= self._is_listed_as_missing(learnt_decimal or self.decimal)

        # Labels such as 10% or 1,2 stay as they are written, and so do a few such levels among words.
        present = ~missing & ~maybe_missing
        words, marks = words[present], (options.decimal or ".", options.thousands or "")
        if role in ("label", "text"):
            self.is_text = role == "text" or sheet.typed or not is_number(words, *marks).all()
            # So do labels that only their spelling tells apart, as with the versions 1.1 and 1.10.
            fractions = present & (self.numbers % 1 > 0)
            self.is_text |= not options.merge_labels and cells[fractions].nunique() > self.numbers[fractions].nunique()
        elif present.any() and words.isin(["true", "false"]).all():
            self.is_boolean, self.numbers = True, (cells.str.lower() == "true").astype(float)
        elif present.any() and role == "feature":
            has_numbers = self.numbers[present].notna().mean() > 0.5 or is_number(words, *marks).any()
            self.is_text = stored_as_text or not has_numbers
        self.missing = missing if self.is_text else ~present

    def _is_listed_as_missing(self, decimal: str) -> Any:
        """By value, because -999 may be saved as -999.0, or as -999,00."""
        if not self._options.missing:
            return False
        listed = pd.Series(self._options.missing).str.strip()
        return self.numbers.isin(parse(listed, decimal).fillna(parse(listed, ".")).fillna(parse(listed, ",")).dropna())

    def values(self, keep: Any) -> np.ndarray:
        """Floats or text for the rows in `keep`, with NaN or `None` where one is missing."""
        present, values = keep & ~self.missing, np.full(len(keep), None if self.is_text else np.nan)
        if present.any():
            values[present] = (self._as_labels if self.is_text else self._as_numbers)(self.cells[present])
        return values[keep]

    def refuse_missing(self, remedy: str) -> None:
        if self.missing.any():
            count = f"{self.missing.sum():,} in this column"
            raise self.error(self.missing.idxmax(), f"the value is missing ({count}). Fill it in, or {remedy}.")

    def error(self, row: Any, message: str) -> ValueError:
        return ValueError(f"{self._sheet.source}, {self._sheet.line(row)}, column {self.name!r}: {message}")

    def _as_numbers(self, cells: Any) -> Any:
        numbers, first = self.numbers[cells.index], cells.index[0]
        if numbers.isna().any():
            raise self._not_a_number(numbers.isna().idxmax(), numbers.first_valid_index())
        if np.isinf(numbers).any():
            cell = cells[row := numbers.abs().idxmax()]
            raise self.error(row, f"{cell} is not finite. Correct it, or add --missing={cell} --drop-missing.")
        if len(doubtful := self._doubtful.intersection(cells.index)):
            cell = cells[doubtful[0]]
            raise self.error(doubtful[0], f"{cell!r} may be a decimal, or {re.sub('[.,]', '', cell)}. {SAY_WHICH}")
        if cells.dtype != float and cells.str.contains(f"[{UNITS}]").any():
            units = cells.str.replace(f"[^{UNITS}]+", "", regex=True)
            self.unit = units[first]
            if len(odd := cells[units != self.unit]):
                unlike = f"{odd.iloc[0]!r} is not in the unit of {cells[first]!r} ({self._sheet.line(first)})"
                raise self.error(odd.index[0], f"{unlike}. Write the whole column in one way.")
        # A bare 5 is the same as $5, but for 5% a bare number may be 5 or 0.05.
        unit = self.unit if self._learnt is None else self._learnt.get("units", {}).get(fold(self.name), "")
        if unit != self.unit and ("%" in (unit, self.unit) or (unit and self.unit)):
            written = f"amounts in {unit}" if unit else "plain numbers"
            raise self.error(first, f"the training rows hold {written}, unlike {cells[first]}. Write it as they do.")
        return numbers

    def _not_a_number(self, row: Any, row_of_a_number: Any = None) -> ValueError:
        cell, remedy = self.cells[row], ""
        fault = "is not stored as a number" if self._sheet.typed else "is not a number"
        if self._options.headerless and row == self.cells.index[0] and row_of_a_number:
            remedy = " If this row is a header, leave out --no-header, or pass over it with --skip-rows."
        elif _DATE.fullmatch(fold(cell[:80])):
            remedy = " Write a date or a time as a number, such as a count of days."
        elif _AMOUNT.fullmatch(fold(cell[:80])):
            remedy = " Write amounts as plain numbers, or check --decimal and --thousands."
        if row_of_a_number:
            fault += f", so the column mixes numbers and text: it has {self.cells[row_of_a_number]!r} on "
            fault += self._sheet.line(row_of_a_number)
            remedy += f" Correct the cell; or, if it marks a missing value, add --missing={cell!r} --drop-missing."
        if self._role == "target" and self.numbers.nunique() < 10:  # many different numbers are no classes
            remedy += " For class labels, choose a classifier: --model logistic, or add --task classification."
        elif self._role == "feature":
            remedy += f" Leave the column out with --ignore {self.name!r}, or list it in --categorical."
        return self.error(row, f"{cell!r} {fault}.{remedy or ' This column must hold numbers.'}")

    def _as_labels(self, cells: Any) -> Any:
        labels = cells.drop_duplicates().map(lambda cell: unicodedata.normalize("NFC", cell))  # each by its first row
        if self._role == "feature":
            self._refuse_as_levels(cells, len(labels))
        if self._role != "text":
            self._check_spellings(labels, mostly_numbers=self.numbers[cells.index].notna().mean() > 0.5)
        if self._options.merge_labels:  # they are then spelt alike in a test file, whichever comes first there
            labels = labels.map(label_key)
        return labels.to_numpy(object)[cells.factorize()[0]]

    def _refuse_as_levels(self, cells: Any, count: int) -> None:
        """Text that nobody called categorical must not become dummy columns if it is something else."""
        sample = cells[~cells.str.lower().isin(_MISSING_OR_LABEL)].head(1000).map(lambda cell: fold(cell[:80]))
        measured = [row for row, text in sample.items() if _DATE.fullmatch(text) or _AMOUNT.fullmatch(text)]
        if 2 * len(measured) > len(sample) and not self._is_category:  # dummies would lose their order and spacing
            raise self._not_a_number(measured[0])
        if self._sheet.ambiguous and self._sheet.sep == ",":  # this may be two columns, cut at a decimal comma
            raise self._not_a_number(cells.index[0])
        if nearly_all(count, len(cells)):
            raise self.error(
                cells.index[0],
                f"{cells.iloc[0]!r} is not a number, and nearly every row has a level of its own ({count:,} in "
                f"{len(cells):,} complete rows), so nothing can be learnt from it. Leave it out with --ignore "
                f"{self.name!r}.",
            )

    def _check_spellings(self, labels: Any, mostly_numbers: bool) -> None:
        kind = "level" if self._role == "feature" else "class"
        same, alike = {}, {}
        for row, label in labels.items():
            other = same.setdefault(label_key(label), row)
            if labels[other] != label and not self._options.merge_labels:
                clash = f"{label!r} differs only by case or spaces from {labels[other]!r} ({self._sheet.line(other)})"
                raise self.error(row, f"{clash}. If they are one {kind}, add --merge-labels.")
            if other != row:
                continue
            # Levels may also differ by a final full stop, or by the width of their letters.
            similar = alike.setdefault(label_key(unicodedata.normalize("NFKC", label)).rstrip(".,;:"), label)
            doubt = ""
            if kind == "level" and similar != label:
                doubt = f"and {similar!r} are taken as two levels. If they are one, spell them alike."
            elif label.lower() in _MISSING_OR_LABEL or (mostly_numbers and np.isnan(self.numbers[row])):
                doubt = f"is taken as a {kind}. If it marks a missing value, add --missing={label!r} --drop-missing"
                doubt += " or --impute." if kind == "level" else "."
            if doubt:
                warnings.warn(str(self.error(row, f"{label!r} {doubt}")), stacklevel=2)
