"""The ways in which tables write numbers: decimal points or commas, grouped digits, percents and currencies."""

from typing import Any

import pandas as pd

UNITS, _SIGN = "%$€£¥₹₩₽", "[-+\N{MINUS SIGN}]?"
_SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
_GROUPING = {",": ",", ".": r"\.", " ": f"[{_SPACES}]", "'": "['\N{RIGHT SINGLE QUOTATION MARK}]"}


def is_number(texts: Any, decimal: str, thousands: str) -> Any:
    """Digits are grouped in threes, by one of the marks in `thousands`, or not at all. So 1,5 is never 15."""
    whole = "|".join(["[0-9]+", *(f"[1-9][0-9]{{0,2}}(?:{_GROUPING[mark]}[0-9]{{3}})+" for mark in thousands)])
    return texts.str.fullmatch(f"{_SIGN}(?:(?:{whole})(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+)?")


def parse(texts: Any, decimal: str, thousands: str | None = None) -> Any:
    """The numbers under this decimal mark, without their units, and NaN for any other text.

    >>> parse(pd.Series(["1.234,5", "-$2", "11,1 %", "1.5"]), ",").tolist()
    [1234.5, -2.0, 11.1, nan]
    """
    codes, distinct = texts.factorize()  # so that each text is examined once
    bare: Any = pd.Series(distinct)
    if bare.str.contains(f"[{UNITS}]").any():
        bare = bare.str.replace(f"^({_SIGN})[{UNITS}][{_SPACES}]?", r"\1", regex=True).str.rstrip(UNITS + _SPACES)
    thousands = thousands or "".join(_GROUPING).replace(decimal, "")
    digits = bare[is_number(bare, decimal, thousands)]
    digits = digits.str.replace("|".join(_GROUPING[mark] for mark in thousands), "", regex=True)
    digits = digits.str.replace(",", ".").str.replace("\N{MINUS SIGN}", "-")
    numbers = pd.Series(digits.to_numpy(object).astype(float), digits.index)
    return numbers.reindex(codes).set_axis(texts.index)


def proven_marks(texts: Any) -> set[str]:
    """The decimal marks that some text proves, as 1,5 does. 1.000 proves none, nor does the address 10.100.200.250."""
    texts = texts[texts.str.contains("[.,]")]
    point, comma = parse(texts, ".").notna(), parse(texts, ",").notna()
    proofs = {".": point & ~comma, ",": comma & ~point & texts.str.contains(",")}
    return {mark for mark, proof in proofs.items() if proof.any()}
