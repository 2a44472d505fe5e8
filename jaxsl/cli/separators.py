"""Finds what divides the fields of a text file, by asking `csv.Sniffer`."""

import csv
import re
from pathlib import Path

WHITESPACE = r"\s+"  # as pandas writes it

_SPELT = {",": ",", ";": "';'", "\t": "tab", "|": "'|'"}
_SNIFFED = ",", ";", "\t"
_LONGEST_SAMPLE = 20_000  # the sniffer's time grows faster than its sample


def named_separator(option: str) -> str:
    """The separator that `--sep` gives."""
    sep = {"tab": "\t", r"\t": "\t", "whitespace": WHITESPACE}.get(option, option)
    if sep != WHITESPACE and (len(sep) != 1 or not sep.isascii() or sep in '"\r\n'):
        raise ValueError(f"--sep must be one character such as ';', or the word tab or whitespace; got {sep!r}.")
    return sep


def usual_separator(path: Path) -> str:
    return "\t" if path.suffix.lower() in (".tsv", ".tab") else ","


def sniff(lines: list[str]) -> list[str]:
    """The separators that fit the first of these lines. If there are several, those that fit all the lines."""
    found = [sep for sep in _SNIFFED if _fits(lines[0], sep)]
    return found if len(found) < 2 else [sep for sep in found if _fits("\n".join(lines), sep)] or found


def _fits(sample: str, sep: str) -> bool:
    try:
        csv.Sniffer().sniff(sample[:_LONGEST_SAMPLE], sep)
    except csv.Error:
        return False
    return True


def ambiguity(found: list[str]) -> str:
    choices = " or ".join(f"--sep {_SPELT[sep]}" for sep in found)
    return f"The separator is ambiguous, as the lines hold {' and '.join(map(repr, found))}: say which, with {choices}."


def separator_hint(line: str, sep: str | None) -> str:
    others = [char for char in _SPELT if char != sep and char in line]
    return f" For the separator seen there, add --sep {_SPELT[max(others, key=line.count)]}." if others else ""


def whitespace_hint(lines: list[str], sep: str) -> str:
    """For a message, if runs of spaces would divide these lines evenly, and into more fields than `sep` does."""
    first, *rest = (len(re.findall(r'"[^"]*"|\S+', line)) for line in lines)
    even = len(set(rest)) == 1 and rest[0] - first in (0, 1)  # R leaves the row names without a header
    if even and first > lines[0].count(sep) + 1 and (sep == "\t" or sep not in lines[0]):
        return "If spaces divide the fields, add --sep whitespace."
    return ""
