"""Tables as text, HTML and JSON. Whatever a cell holds is shown as it is, never read as markup."""

import html
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

_MOST_ROWS = 120
_NOTE_WIDTH = 110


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


class Tabular:
    """A result that prints as its table, in a terminal or a notebook."""

    def table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.table().text()

    def _repr_html_(self) -> str:
        return self.table().html()


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def show(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def describe(setting: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} = {show(value)}" for name, value in setting.items())


def estimate(value: float, stderr: float) -> str:
    """A value to the second digit of its standard error.

    >>> estimate(0.123456, 0.00123), estimate(1234.5, 560.0), estimate(2e-7, 3e-8), estimate(0.09, 0.0)
    ('0.1235 ± 0.0012', '1230 ± 560', '2.00e-07 ± 3.0e-08', '0.09')
    """
    if not math.isfinite(value) or not math.isfinite(stderr) or stderr <= 1e-12 * abs(value):
        return f"{value:.5g}"
    decimals = 1 - math.floor(math.log10(stderr))
    if -3 <= decimals <= 7:
        return " ± ".join(f"{round(number, decimals):.{max(decimals, 0)}f}" for number in (value, stderr))
    digits = decimals + math.floor(math.log10(abs(value))) if value else 0
    return f"{value:.{min(max(digits, 0), 6)}e} ± {stderr:.1e}"


def estimates(values: np.ndarray, stderr: np.ndarray) -> list[str]:
    """A column of `estimate`s, lined up on the ± sign."""
    parts = [estimate(v, s).partition(" ± ") for v, s in zip(values.flat, stderr.flat, strict=True)]
    width = max(len(sign + error) for _, sign, error in parts)
    return [value + (sign + error).ljust(width) for value, sign, error in parts]


def strict_json(value: Any) -> Any:
    """Plain lists, dicts and numbers. JSON has no NaN or infinity, so they become null."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {str(key): strict_json(inner) for key, inner in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [strict_json(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
