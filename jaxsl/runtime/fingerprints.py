"""What is kept of a user's function, to tell later, or on another machine, whether it still computes the same.

A function may read private data, and a fingerprint goes into files that are shared. So it holds only checksums.
"""

import functools
import hashlib
import importlib
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxsl.runtime.compiled import call_compiled
from jaxsl.runtime.precision import full_precision
from jaxsl.runtime.pytrees import join, split
from jaxsl.runtime.traces import Trace, as_numpy, trace

EXAMPLES = 3
_COMPARED_ENTRIES = 256  # of each output


class Fingerprint:
    """The program that a function traces to, and its outputs on a few examples.

    Attributes:
        name: Says which of the user's functions it is about, such as `model.basis`.
        digest: Of the program without its constants. `None` if it runs Python code, so that only `outputs` can tell.
        exact_digest: Of the program with every bit of its constants.
        constants: The `constant_checksums` of the numbers that the program holds.
        tracer: Stands for the code, JAX aside, that the program also passed through.
        key: Equal for two fingerprints of one process if one compiled program serves both. It is not saved.
    """

    name: str
    digest: str | None
    exact_digest: str | None
    constants: np.ndarray
    tracer: str
    key: Hashable = None

    def __init__(self, name: str, traced: Trace | None, output: Callable[[int], Any]) -> None:
        """`output(i)` is the output on example `i`."""
        self.name, self.tracer, self._output = name, _tracer(), output
        self.digest = None if traced is None or traced.callbacks else traced.digest
        self.exact_digest = None if traced is None or traced.callbacks else traced.exact_digest
        self.constants = constant_checksums([] if traced is None else traced.constants)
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
    def outputs(self) -> np.ndarray:
        """Their `output_checksums`. They take a compilation, so they wait until they are needed, mostly for a file."""
        return self._compute_outputs()

    def _compute_outputs(self) -> np.ndarray:
        with full_precision():
            leaves = [leaf for number in range(EXAMPLES) for leaf in jax.tree.leaves(self._output(number))]
            return output_checksums([as_numpy(leaf).flat[:_COMPARED_ENTRIES] for leaf in leaves])

    def __getstate__(self) -> dict[str, Any]:
        kept = "name", "digest", "exact_digest", "constants", "tracer", "outputs"
        return {name: getattr(self, name) for name in kept}

    def same_program(self, other: "Fingerprint") -> bool:
        """For fingerprints from the same versions of the libraries. Other machines may round constants otherwise."""
        if self.digest != other.digest:
            return False
        if self.exact_digest is not None and self.exact_digest == other.exact_digest:
            return True
        # A constant that is tiny may be the rounding of 0, or may matter. The outputs tell which.
        tolerances = np.array([np.finfo(np.float64).eps, np.finfo(np.float32).eps]) ** 0.6
        return bool((np.abs(self.constants - other.constants) <= tolerances).all()) and self.same_outputs(other)

    def same_outputs(self, other: "Fingerprint") -> bool:
        """To about 6 digits in float64."""
        if self.outputs.shape != other.outputs.shape:
            return False
        (size, eps, scale, checksum), (other_size, _, other_scale, other_checksum) = self.outputs.T, other.outputs.T
        tolerance = eps**0.4
        same_scale = np.abs(scale - other_scale) <= tolerance * scale
        same_entries = np.abs(checksum - other_checksum) <= tolerance * np.sqrt(size)  # their errors add at random
        return bool(((size == other_size) & same_scale & same_entries).all())


def constant_checksums(constants: Sequence[np.ndarray]) -> np.ndarray:
    """Two checksums for a whole program: of its constants in double precision or integers, and of the coarser ones."""
    precise, coarse = [np.zeros(0)], [np.zeros(0)]
    for constant in constants:
        (coarse if _eps(constant) > np.finfo(float).eps else precise).append(_floats(constant))
    return np.array([_checksum(np.concatenate(precise)), _checksum(np.concatenate(coarse))])


def output_checksums(outputs: Sequence[np.ndarray]) -> np.ndarray:
    """A row for each output: its size, its machine epsilon, the mean size of its entries, and their checksum."""
    rows = []
    for output in outputs:
        values = _floats(output)
        scale = np.abs(values[np.isfinite(values)]).sum() / max(values.size, 1)
        # An entry under a thousandth of the usual size may be mostly rounding, so it counts in absolute terms.
        rows.append([values.size, _eps(output), scale, _checksum(values / (scale or 1) * 1000)])
    return np.array(rows, float).reshape(-1, 4)


def _checksum(values: np.ndarray) -> float:
    """A sum with fixed random weights. A hash would change with the last bit, and this changes only as much as they do.

    `arcsinh` is linear near 0 and logarithmic far from it, so a huge value does not drown the others.
    """
    weights = np.random.RandomState(0).uniform(-1, 1, len(values))  # NumPy promises never to change this stream
    weights += np.sign(weights)
    terms = np.nan_to_num(np.arcsinh(values), nan=1000, posinf=2000, neginf=-2000)
    return float(np.sum(weights * terms))


def _floats(array: np.ndarray) -> np.ndarray:
    return (np.stack([np.real(array), np.imag(array)]) if array.dtype.kind == "c" else array).astype(float).ravel()


def _eps(array: np.ndarray) -> float:
    return float(np.finfo(array.dtype if array.dtype.kind in "fc" else float).eps)


@functools.cache
def _tracer() -> str:
    """jaxsl's source, and the versions of the libraries that users' models are most often written with."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    versions = [f"{name} {importlib.import_module(name).__version__}" for name in ("equinox", "optax")]
    return ", ".join([f"jaxsl {digest.hexdigest()[:16]}", *versions])
