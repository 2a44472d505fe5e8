"""Reads, from the text of a program compiled for a GPU, which kernels a chunk launches and how many bytes each moves.

A kernel moves its operands and its results, and the caches get no credit. Of an array that it only slices, or updates
in place, only that part counts. A loop of unknown length counts as one turn.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

_BOOKKEEPING = {"bitcast", "constant", "copy-done", "get-tuple-element", "opt-barrier", "parameter", "tuple"}
_UPDATE_OPERAND = {"dynamic-update-slice": 1, "scatter": 2}
_SLICING = {"slice", "dynamic-slice", "gather"}


class Launches(NamedTuple):
    """Of one kernel, in one chunk."""

    label: str
    count: int
    bytes: int
    """Of all launches together."""


@dataclass
class _Operation:
    name: str
    kind: str
    bytes: int
    """Of its results."""
    operands: list["_Operation"]
    line: str

    def calls(self) -> list[str]:
        called = re.search(r"(?:body|calls|to_apply|computations)=({.*?}|%[\w.-]+)", self.line)[1]
        return re.findall(r"%([\w.-]+)", called)

    def source(self) -> "_Operation":
        """The operation whose memory this one's result is."""
        return self.operands[0].source() if self.kind == "bitcast" else self


def launches_per_chunk(text: str) -> list[Launches]:
    """For a program that is a loop over chunks. Those that move most come first."""
    computations = dict(_computations(text))
    main = computations[re.search(r"^ENTRY %([\w.-]+)", text, re.MULTILINE)[1]]

    def walk(operations: list[_Operation], count: int) -> Iterator[Launches]:
        for operation in operations:
            if operation.kind in ("while", "call", "conditional"):
                turns = re.search(r'"known_trip_count":{"n":"(\d+)"', operation.line)
                for name in operation.calls():
                    yield from walk(computations[name], count * (int(turns[1]) if turns else 1))
            elif operation.kind not in _BOOKKEEPING:
                fused = computations[operation.calls()[0]] if operation.kind == "fusion" else None
                origin = re.search(r'op_name=".*?([^/"]*)"', operation.line)
                label = f"{operation.name} {origin[1] if origin else ''}"
                yield Launches(label, count, count * _bytes_moved(operation, fused))

    return sorted(walk([one for one in main if one.kind == "while"], 1), key=lambda kernel: -kernel.bytes)


def _bytes_moved(kernel: _Operation, fused: list[_Operation] | None) -> int:
    if fused is None:
        return kernel.bytes + sum(operand.bytes for operand in kernel.operands)
    total = kernel.bytes
    for parameter in (one for one in fused if one.kind == "parameter"):
        users = [one for one in fused if one.kind != "bitcast" and any(o.source() is parameter for o in one.operands)]
        if updates := [one for one in users if one.kind in _UPDATE_OPERAND and one.operands[0].source() is parameter]:
            total += updates[0].operands[_UPDATE_OPERAND[updates[0].kind]].bytes - parameter.bytes
        elif all(one.kind in _SLICING for one in users):
            total += min(parameter.bytes, sum(one.bytes for one in users))
        else:
            total += parameter.bytes
    return total


def _computations(text: str) -> Iterator[tuple[str, list[_Operation]]]:
    for title, body in re.findall(r"^(?:ENTRY )?%([\w.-]+) [^\n]*{\n(.*?)^}", text, re.MULTILINE | re.DOTALL):
        known: dict[str, _Operation] = {}
        for line in re.finditer(r"%([\w.-]+) = (.*?) ([a-z][\w-]*)\(([^)]*).*", body):
            name, shape, kind, arguments = line.groups()
            if kind == "custom-call":
                shape = shape.partition(", s8[")[0]  # a library's scratch space, which it may never touch
            operands = [known[one] for one in re.findall(r"%([\w.-]+)", arguments)]
            known[name] = _Operation(name, kind, _bytes_in(shape), operands, line[0])
        yield title, list(known.values())


def _bytes_in(shape: str) -> int:
    arrays = re.findall(r"\b(?:pred|[fsu](\d+))\[([\d,]*)\]", shape)
    return sum(int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", sides))) for bits, sides in arrays)
