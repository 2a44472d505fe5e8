"""Tables as text, HTML, LaTeX and JSON. Whatever a cell holds is shown as it is, never read as markup."""

import html
import math
import os
import re
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_MOST_ROWS = 120
_NOTE_WIDTH = 110
_IN_LATEX = {char: "\\" + char for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "²": r"$^2$",
    "\0": "{}",
}


class Table(NamedTuple):
    title: str
    columns: Mapping[str, Sequence[str]]
    notes: Sequence[str] = ()

    def _rows(self) -> list[tuple[str, ...]]:
        rows = list(zip(*self.columns.values(), strict=True))
        half = _MOST_ROWS // 2
        return rows if len(rows) <= _MOST_ROWS else [*rows[:half], ("...",) * len(self.columns), *rows[-half:]]

    def text(self) -> str:
        rows = [tuple(map(printable, row)) for row in [tuple(self.columns), *self._rows()]]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
        notes = [textwrap.fill(printable(note), _NOTE_WIDTH, subsequent_indent="  ") for note in self.notes]
        return "\n\n".join(part for part in (printable(self.title), "\n".join(lines), "\n".join(notes)) if part)

    def html(self) -> str:
        def line(tag: str, cells: Sequence[str]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        body = "".join(line("td", row) for row in self._rows())
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)
        # The classes keep a notebook from typesetting text between dollar signs.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{html.escape(self.title)}</b></p>'
            f"<table><thead>{line('th', list(self.columns))}</thead><tbody>{body}</tbody></table>{notes}</div>"
        )

    def latex(self, booktabs: bool = False) -> str:
        """A `tabular` with every row, after the title and the notes as comments."""
        top, middle, bottom = (r"\toprule", r"\midrule", r"\bottomrule") if booktabs else [r"\hline"] * 3
        columns = {name: cells for name, cells in self.columns.items() if name or any(cells)}
        sides = "".join("r" if all(map(_is_number, cells)) else "l" for cells in columns.values())
        head, *rows = (
            " & ".join(map(_latex_cell, row)) + r" \\" for row in [columns, *zip(*columns.values(), strict=True)]
        )
        comments = [f"% {latex_text(text)}" for text in (self.title, *self.notes)]
        return "\n".join(
            [*comments, rf"\begin{{tabular}}{{{sides}}}", top, head, middle, *rows, bottom, r"\end{tabular}", ""]
        )


class Number(str):
    """A cell that jaxsl has formatted, so that LaTeX may set it as mathematics."""


class Tabular:
    """A result that prints as its table, in a terminal or a notebook."""

    def table(self) -> Table:
        raise NotImplementedError

    def to_latex(self, path: str | os.PathLike[str] | None = None, *, booktabs: bool = False) -> str:
        """The table as a LaTeX `tabular`, also written to `path` if that is given. Only `booktabs` needs a package."""
        return written(self.table().latex(booktabs), path)

    def __repr__(self) -> str:
        return self.table().text()

    def _repr_html_(self) -> str:
        return self.table().html()


def written(text: str, path: str | os.PathLike[str] | None) -> str:
    if path is not None:
        Path(path).write_text(text, encoding="utf-8")
    return text


def latex_text(text: str) -> str:
    r"""Text that LaTeX sets as it is.

    >>> print(latex_text("a_b & 5%"))
    a\_b \& 5\%
    """
    text = re.sub(r"(?<=[-'`,!?])(?=[-'`,])", "\0", printable(text))  # such pairs would become one character
    return "".join(_IN_LATEX.get(char, char) for char in text)


def _is_number(cell: str) -> bool:
    return isinstance(cell, Number) or bool(re.fullmatch(r"-?[\d.,]*(e[-+]\d+)?", cell))


def _latex_cell(cell: str) -> str:
    if not isinstance(cell, Number):
        return "{}" * cell.lstrip().startswith(("[", "*")) + latex_text(cell)  # after a row's end, these are options
    if (text := cell.strip()) in ("", "nan"):
        return "--"
    text = re.sub(r"e([-+]\d+)", lambda power: rf"\times10^{{{int(power[1])}}}", text.replace("inf", r"\infty"))
    return "$" + text.replace("±", r"\pm") + "$"


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def show(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def describe(setting: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} = {show(value)}" for name, value in setting.items())


def estimates(values: np.ndarray, stderr: np.ndarray) -> list[str]:
    """A column of values with their standard errors, all in one format, and lined up on the ± sign.

    It has the decimals that give the middle standard error two digits, and the least at least one. Where the sizes lie
    too far apart for that, every entry has an exponent.

    >>> estimates(np.array([0.123456, 2.5]), np.array([0.00123, 0.004]))
    ['0.1235 ± 0.0012', '2.5000 ± 0.0040']
    >>> estimates(np.array([2e-7, 512.0]), np.array([3e-8, 90.0]))
    ['2.00e-07 ± 3.0e-08', '5.12e+02 ± 9.0e+01']
    """
    values, stderr = (np.asarray(part, float).ravel() for part in (values, stderr))
    known = np.isfinite(values) & np.isfinite(stderr) & (stderr > 1e-12 * np.abs(values))
    known &= stderr > 1e-13 * np.abs(values[np.isfinite(values)]).max(initial=0)  # the rest is rounding
    if not known.any():
        return numbers(values)
    places = -np.floor(np.log10(stderr[known]))
    decimals = int(max(np.median(places) + 1, places.max()))
    if _fits_fixed(values, decimals):
        parts = [
            (_fixed(value, decimals), _fixed(error, decimals)) for value, error in zip(values, stderr, strict=True)
        ]
    else:
        digits = places + 1 + np.floor(np.log10(np.maximum(np.abs(values), stderr)[known]))
        decimals = int(np.clip(np.ceil(np.median(digits)), 1, 6))
        parts = [(f"{value:.{decimals}e}", f"{error:.1e}") for value, error in zip(values, stderr, strict=True)]
    errors = [f" ± {error}" * bool(shown) for (_, error), shown in zip(parts, known, strict=True)]
    return [Number(value + error.ljust(max(map(len, errors)))) for (value, _), error in zip(parts, errors, strict=True)]


def numbers(values: Any, digits: int = 4) -> list[str]:
    """A column of values that have no standard error, in one format that gives the least of them `digits - 1` digits.

    >>> numbers([0.09, 1.5]), numbers([3e-9, 20.0], digits=2)
    (['0.0900', '1.5000'], ['3.0e-09', '2.0e+01'])
    """
    values = np.asarray(values, float).ravel()
    sizes = np.abs(values[np.isfinite(values)])
    sizes = sizes[sizes > 1e-13 * sizes.max(initial=0)]
    places = -np.floor(np.log10(sizes)) if len(sizes) else np.array([1 - digits])
    decimals = int(max(places.min() + digits - 1, places.max() + max(digits - 2, 0)))
    fixed = _fits_fixed(values, decimals)
    return [Number(_fixed(value, decimals) if fixed else f"{value:.{digits - 1}e}") for value in values]


def _fits_fixed(values: np.ndarray, decimals: int) -> bool:
    largest = np.abs(values[np.isfinite(values)]).max(initial=1)
    return -3 <= decimals <= 8 and max(decimals, 0) + math.log10(largest) < 9


def _fixed(value: float, decimals: int) -> str:
    return f"{round(float(value), decimals) + 0.0:.{max(decimals, 0)}f}"


def key_text(key: Any) -> str:
    """Linked keys are joined by commas."""
    return ",".join(map(str, key)) if isinstance(key, tuple) else str(key)


def strict_json(value: Any) -> Any:
    """Plain lists, dicts and numbers. JSON has no NaN or infinity, so they become null."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {key_text(key): strict_json(inner) for key, inner in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [strict_json(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
