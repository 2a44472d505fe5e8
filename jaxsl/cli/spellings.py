"""The ways in which files write numbers, gaps and labels."""

import re
import unicodedata

from jaxsl.cli.options import FormatOptions
from jaxsl.cli.sheet import fold

MISSING = "", "?", "n/a", "#n/a", "nan", "<na>"
MISSING_OR_LABEL = "na", "n.a.", "none", "null", "missing", "-", "--", ".", "\N{EN DASH}", "\N{EM DASH}"
BOOLEANS = "false", "true"
GROUPING = {
    ",": ",",
    ".": r"\.",
    " ": "[ \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}]",
    "'": "['\N{RIGHT SINGLE QUOTATION MARK}]",
}

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}([ t,].*)?|\d{4}[-/](0[1-9]|1[0-2])|\d{1,2}/\d{4}|\d+:\d\d.*"
    rf"|([a-z]+,? )?(\d{{1,4}}(st|nd|rd|th|\.)?[- /]?{_MONTH}([- /,]+\d.*)?|{_MONTH}[- /]\d.*)"
)
_CURRENCY = r"(usd|eur|gbp|chf|jpy|cny|inr|cad|aud|sek|nok|dkk|pln|brl|kr|rs|fr)\.?|[a-z]{1,2}\$"
# A sign or a currency, digits, and a unit. Ranks (2nd) and bands (18-25, <5, 65+) are levels.
_QUANTITY = re.compile(
    rf"({_CURRENCY})?[^\w<>≤≥#]{{0,4}}"
    r"\d[\d.,'\N{RIGHT SINGLE QUOTATION MARK} _/]*([ed][-+]?\d+)? ?([^\d+]{1,12}[23]?)?|[-+]?inf(inity)?"
)
_ORDINAL = re.compile(r"\d+(st|nd|rd|th)\b.*")


def check_marks(options: FormatOptions) -> None:
    if options.decimal not in (None, ".", ","):
        raise ValueError(f"--decimal must be '.' or ',', got {options.decimal!r}.")
    if options.thousands not in (None, *GROUPING):
        raise ValueError(f"--thousands must be one of {', '.join(map(repr, GROUPING))}; got {options.thousands!r}.")
    if options.thousands == (options.decimal or "."):
        raise ValueError(f"--thousands {options.thousands} is also the decimal mark. Give the other one to --decimal.")


def number_pattern(decimal: str | None, thousands: str | None) -> str:
    """Digits are grouped in threes or not at all, so that 1,5 is never read as 15."""
    whole = "[0-9]+" + (f"|[1-9][0-9]{{0,2}}(?:{GROUPING[thousands]}[0-9]{{3}})+" if thousands else "")
    mark = re.escape(decimal or ".")
    return f"[-+\N{MINUS SIGN}]?(?:(?:{whole})(?:{mark}[0-9]*)?|{mark}[0-9]+)(?:[eE][-+]?[0-9]+)?"


def reads(cell: str, decimal: str | None, thousands: str | None) -> bool:
    return bool(re.fullmatch(number_pattern(decimal, thousands), cell))


def other_readings(cell: str) -> list[str]:
    """The options under which the cell is a number."""
    return [
        f"--decimal {decimal!r}" + (f" --thousands {thousands!r}" if thousands else "")
        for decimal in ".,"
        for thousands in [t for t in (None, *GROUPING) if t != decimal and reads(cell, decimal, t)][:1]
    ]


def is_date(cell: str) -> bool:
    return bool(_DATE.fullmatch(fold(cell[:80])))


def is_measurement(cell: str) -> bool:
    """Whether text stands for an amount or a time, whose order and spacing dummy columns would lose.

    >>> [is_measurement(cell) for cell in ("$1,200", "12 %", "3.5 kg", "5 Jan 2024", "2nd", "18-25", "B12")]
    [True, True, True, True, False, False, False]
    """
    text = fold(cell[:80])
    return is_date(cell) or bool(_QUANTITY.fullmatch(text) and not _ORDINAL.fullmatch(text))


def rough_key(label: str) -> str:
    """What labels share if they also differ by a final full stop, or by the width of their letters."""
    return label_key(unicodedata.normalize("NFKC", label)).rstrip(".,;:")


def label_key(label: str) -> str:
    """What labels share if they differ only by case or spaces."""
    return fold(label).replace(" ", "")
