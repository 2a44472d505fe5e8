"""What two runs must agree on to be parts of one study, and a fit and a model to belong together."""

import platform
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxsl.files.settings import HOLDS_CODE, OWN_CODE, settings_of
from jaxsl.runtime.fingerprints import Fingerprint
from jaxsl.version import __version__


def libraries() -> dict[str, str]:
    return {"jaxsl": __version__, "jax": jax.__version__, "numpy": np.__version__, "python": platform.python_version()}


@dataclass(frozen=True)
class Identity:
    settings: dict[str, str] = field(default_factory=dict)
    """Text by dotted path, such as `model.l2`."""
    functions: tuple[Fingerprint, ...] | None = ()
    """Of the user's code. `None` in a file of format version 1, which has none."""
    function_index: np.ndarray | None = field(default=None, compare=False)
    """For each place in the cells where code can be, which of `functions` is there, or -1. `None` if each has one."""
    versions: dict[str, str] = field(default_factory=libraries)
    """Of the libraries that computed the result. A file has them in its header."""

    @staticmethod
    def of(things: Mapping[str, Any], functions: Sequence[Fingerprint | None] = ()) -> "Identity":
        """`functions` are those of every cell in turn, with `None` where there is no user's code."""
        settings = {path: text for name, thing in things.items() for path, text in settings_of(name, thing).items()}
        numbers = {function: i for i, function in enumerate(dict.fromkeys(filter(None, functions)))}
        if len(numbers) in (0, len(functions)):
            return Identity(settings, tuple(numbers))
        index = np.array([-1 if function is None else numbers[function] for function in functions], np.int32)
        return Identity(settings, tuple(numbers), index)

    def differences(self, other: "Identity") -> list[str]:
        """In words. Empty if none is found."""
        lacks_fingerprints = self.functions is None or other.functions is None
        found = list(differing(self.settings, other.settings, lacks_fingerprints))
        return found or [f"{name} is not the same: it computes something else" for name in self.changed_code(other)]

    def changed_code(self, other: "Identity") -> list[str]:
        """The names of the functions that compute something else in `other`."""
        if self.functions is None or other.functions is None:
            return []
        old, new = self._by_place(), other._by_place()
        if [function is None for function in old] != [function is None for function in new]:
            return list(dict.fromkeys(function.name for function in (*self.functions, *other.functions)))
        same = Fingerprint.same_program if self._traced_alike(other) else Fingerprint.same_outputs
        pairs = dict.fromkeys(zip(old, new, strict=True))
        return list(dict.fromkeys(b.name for a, b in pairs if a and b and not same(a, b)))

    def _by_place(self) -> list[Fingerprint | None]:
        choices = [*(self.functions or ()), None]
        return choices[:-1] if self.function_index is None else [choices[i] for i in self.function_index.tolist()]

    def caveat(self, other: "Identity") -> str | None:
        """If the user's code could be compared only in part: which code, and why."""
        if self.functions is None or other.functions is None:
            names = dict.fromkeys((other if self.functions is None else self)._code_names())
            reason = "a file of an older format does not record what a function computes"
        else:
            names = dict.fromkeys([] if self._traced_alike(other) else self._code_names())
            reason = "the versions of JAX, jaxsl or optax differ, so only the outputs on a few examples were compared"
        if not names:
            return None
        return f"{', '.join(names)} could be only partly checked: {reason}. Make sure that the code is unchanged."

    def _code_names(self) -> list[str]:
        if self.functions is None:
            return [path for path, text in self.settings.items() if text == OWN_CODE]
        return [function.name for function in self.functions]

    def _traced_alike(self, other: "Identity") -> bool:
        """One function traces to other programs under other versions of the libraries."""
        tracers = {function.tracer for function in (*(self.functions or ()), *(other.functions or ()))}
        return self.versions.get("jax") == other.versions.get("jax") and len(tracers) <= 1


def differing(first: Mapping[str, Any], second: Mapping[str, Any], skip_code: bool = False) -> Iterator[str]:
    """A phrase for each name whose values differ. With `skip_code`, but not where both stand for code."""
    for name in {**first, **second}:
        a, b = (str(values.get(name, "absent")) for values in (first, second))
        if a != b and not (skip_code and (_both_code(a, b) or _both_code(b, a))):
            yield f"{name} is {a[:80]} against {b[:80]}"


def _both_code(new: str, old: str) -> bool:
    """Version 1 spelled code out with brackets, or by a digest."""
    return new.endswith((OWN_CODE, HOLDS_CODE)) and any(mark in old for mark in ("#", "(", OWN_CODE))
