"""What is kept of a user's function, to tell later, or on another machine, whether it still computes the same."""

import functools
import hashlib
import importlib
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxsl.core.compiled import call_compiled
from jaxsl.core.precision import full_precision
from jaxsl.core.traces import Trace, as_numpy, trace
from jaxsl.core.trees import join, split

EXAMPLES = 3
_KEPT_ENTRIES = 256  # of each output


class Fingerprint:
    """The program that a function traces to, and its outputs on a few examples.

    Attributes:
        name: Says which of the user's functions it is about, such as `model.basis`.
        digest: Of the program without its constants. `None` if it runs Python code, so that only `outputs` can tell.
        constants: The numbers that the program holds.
        tracer: Stands for the code, JAX aside, that the program also passed through.
        key: Equal for two fingerprints of one process if one compiled program serves both. It is not saved.
    """

    name: str
    digest: str | None
    constants: list[np.ndarray]
    tracer: str
    key: Hashable = None

    def __init__(self, name: str, traced: Trace | None, output: Callable[[int], Any]) -> None:
        """`output(i)` is the output on example `i`."""
        self.name, self.tracer, self._output = name, _tracer(), output
        self.digest = None if traced is None or traced.callbacks else traced.digest
        self.constants = [] if traced is None else [np.array(constant) for constant in traced.constants]
        self.key = None if traced is None else traced.key
        if self.digest is None:  # Python code may have changed by the time that the outputs are asked for
            self.outputs = self._compute_outputs()

    @staticmethod
    def of(names: list[str], probe: Callable[..., Any], *arguments: Any) -> "Fingerprint":
        """Of the functions `names`, which `probe(example_number, *arguments)` calls."""
        arrays, skeleton = split((np.uint32(0), *arguments))
        traced = trace(lambda arrays: probe(*join(arrays, skeleton)), arrays, names)
        # The user may go on to change an array in place.
        copies = [np.array(value) if isinstance(value, np.ndarray) else value for value in traced.program.consts]
        program = traced.program.replace(consts=copies)
        run = functools.partial(call_compiled, lambda *arrays: jaxpr_as_fun(program)(*arrays))
        return Fingerprint(" or ".join(names), traced, lambda number: run(np.uint32(number), *arrays[1:]))

    @functools.cached_property
    def outputs(self) -> list[np.ndarray]:
        """They take a compilation, so they wait until they are needed, which is mostly for a file."""
        return self._compute_outputs()

    def _compute_outputs(self) -> list[np.ndarray]:
        with full_precision():
            leaves = [leaf for number in range(EXAMPLES) for leaf in jax.tree.leaves(self._output(number))]
            return [as_numpy(leaf).flat[:_KEPT_ENTRIES] for leaf in leaves]

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("name", "digest", "constants", "tracer", "outputs")}

    def same_program(self, other: "Fingerprint") -> bool:
        """For fingerprints from the same versions of the libraries. Other machines may round constants otherwise."""
        if self.digest != other.digest:
            return False
        pairs = list(zip(self.constants, other.constants, strict=False))
        if self.digest is not None and all(a.tobytes() == b.tobytes() for a, b in pairs):
            return True
        # A constant that is tiny may be the rounding of 0, or may matter. The outputs tell which.
        return all(_close(a, b, power=0.6, least_scale=1.0) for a, b in pairs) and self.same_outputs(other)

    def same_outputs(self, other: "Fingerprint") -> bool:
        pairs = zip(self.outputs, other.outputs, strict=False)
        return len(self.outputs) == len(other.outputs) and all(_close(a, b, power=0.4) for a, b in pairs)


def _close(a: np.ndarray, b: np.ndarray, power: float, least_scale: float = 0.0) -> bool:
    """To within `eps ** power` of each entry, or a thousandth of that of the largest."""
    if a.shape != b.shape or a.dtype.kind not in "fc":
        return np.array_equal(a, b)
    tolerance, scale = np.finfo(a.dtype).eps ** power, np.abs(a[np.isfinite(a)]).max(initial=least_scale)
    return np.allclose(a, b, rtol=tolerance, atol=tolerance * scale / 1000, equal_nan=True)


@functools.cache
def _tracer() -> str:
    """jaxsl's source, and the versions of the libraries that users' models are most often written with."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    versions = [f"{name} {importlib.import_module(name).__version__}" for name in ("equinox", "optax")]
    return ", ".join([f"jaxsl {digest.hexdigest()[:16]}", *versions])
