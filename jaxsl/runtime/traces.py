"""What a function computes now, read from the program that JAX traces it to.

JAX knows a function by its address, so it would go on using the old value of a global, an attribute or an array that
the function reads. A fresh trace holds the current values, however the function reaches them.
"""

import hashlib
import importlib.util
import os
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

_CALLBACKS = "pure_callback", "io_callback"
_ADDRESS = re.compile(r"0x[0-9a-f]+")
_FIXED_CODE = tuple(
    os.path.dirname(str(spec.origin)) + os.sep
    for name in ("jax", "optax", "jaxsl")
    if (spec := importlib.util.find_spec(name))
)
"""The folders of the packages whose functions read no value that a user changes."""

_repeatable: set[str] = set()
"""The digests of the traces that have been seen twice."""

_cache_key = jax.make_user_context()
"""Part of the key of each of JAX's caches, so that under a new value they all miss."""


class Trace(NamedTuple):
    program: core.ClosedJaxpr
    digest: str
    """Of the operations and shapes, without the constants. The same on any machine, within one version of JAX."""
    constants: list[np.ndarray]
    exact_digest: str
    """Of the operations, the shapes and every bit of the constants."""
    callbacks: tuple[Any, ...]
    """Python functions that the program calls as it runs. No trace can see into them."""
    may_be_stale: bool
    """Whether a part of it may be a user's function that `cond`, `scan`, `jit` or the like traced earlier."""

    @property
    def key(self) -> Hashable:
        """Equal for two traces if one compiled program serves both."""
        return self.exact_digest, self.callbacks


def trace(function: Callable[..., Any], arguments: Any, names: Sequence[str]) -> Trace:
    """Trace `function(arguments)` afresh. `names` are the user's functions in it, for the error if it is random."""
    found = _trace_now(function, arguments)
    if found.exact_digest not in _repeatable:
        if _trace_now(function, arguments).exact_digest != found.exact_digest:
            raise ValueError(
                f"{' or '.join(names)} gave other values when it was called again with the same arguments. JAX calls "
                "it once, so NumPy's or Python's random numbers would be the same in every training set. Draw from "
                "the key with jax.random, or draw once outside the function."
            )
        _repeatable.add(found.exact_digest)
    return found


def _trace_now(function: Callable[..., Any], arguments: Any) -> Trace:
    """If JAX has kept an outdated trace of an inner function, drop its caches, so that no compilation uses it."""
    cached = _trace_once(function, arguments)
    if not cached.may_be_stale:  # a trace without the caches takes several times as long
        return cached
    with _cache_key(object()):
        fresh = _trace_once(function, arguments)
    if fresh.exact_digest == cached.exact_digest:
        return cached
    jax.clear_caches()
    return fresh


def _trace_once(function: Callable[..., Any], arguments: Any) -> Trace:
    program = jax.make_jaxpr(lambda arguments: function(arguments))(arguments)  # a new lambda is in no cache
    reader = _Reader()
    reader.read_program(program.jaxpr, program.consts)
    digest = hashlib.sha256(" ".join(reader.words).encode())
    exact = digest.copy()
    for constant in reader.constants:
        exact.update(constant.tobytes())
    return Trace(
        program=program,
        digest=digest.hexdigest(),
        constants=reader.constants,
        exact_digest=exact.hexdigest(),
        callbacks=tuple(reader.callbacks),
        may_be_stale=reader.may_be_stale,
    )


class _Reader:
    """Spells a program out as words, and sets its constants aside. Names and addresses are left out."""

    def __init__(self) -> None:
        self.words: list[str] = []
        self.constants: list[np.ndarray] = []
        self.callbacks: list[Any] = []
        self.may_be_stale = False

    def read_program(self, jaxpr: Any, constants: Sequence[Any]) -> None:
        numbers: dict[Any, int] = {}

        def define(variables: Sequence[Any]) -> None:
            for variable in variables:
                numbers[variable] = len(numbers)
                self.words.append(f"{getattr(variable.aval, 'dtype', '')}{getattr(variable.aval, 'shape', '')}")

        def use(atoms: Sequence[Any]) -> None:
            for atom in atoms:
                if isinstance(atom, core.Literal):
                    self._read_constant(atom.val)
                else:
                    self.words.append(str(numbers[atom]))

        for constant in constants:
            self._read_constant(constant)
        define([*jaxpr.constvars, *jaxpr.invars])
        for equation in jaxpr.eqns:
            self.words.append(equation.primitive.name)
            use(equation.invars)
            for name, value in sorted(equation.params.items()):
                if name != "name":
                    self._read_parameter(value)
            if equation.primitive.name in _CALLBACKS:
                self.callbacks.append(equation.params["callback"])
            self.may_be_stale = self.may_be_stale or _may_call_users_function(equation)
            define(equation.outvars)
        self.words.append("return")
        use(jaxpr.outvars)

    def _read_parameter(self, value: Any) -> None:
        if isinstance(value, core.ClosedJaxpr):
            self.read_program(value.jaxpr, value.consts)
        elif isinstance(value, core.Jaxpr):
            self.read_program(value, ())
        elif isinstance(value, np.ndarray | jax.Array):
            self._read_constant(value)
        elif isinstance(value, tuple | list):
            self.words.append(f"{len(value)}:")
            for part in value:
                self._read_parameter(part)
        elif not callable(value) and "WrappedFun" not in type(value).__name__:  # rules that were not traced
            self.words.append(_ADDRESS.sub("", repr(value)))

    def _read_constant(self, value: Any) -> None:
        self.constants.append(array := as_numpy(value))
        self.words.append(f"constant {array.dtype.str}{array.shape}")


def _may_call_users_function(equation: Any) -> bool:
    if equation.primitive.name == "select_n":  # `vmap` turns a `cond` into its branches and a choice by number
        return equation.invars[0].aval.dtype != bool
    files = (inner.debug_info.func_filename or "" for inner in core.jaxprs_in_params(equation.params))
    return not all(file.startswith(_FIXED_CODE) for file in files)


def as_numpy(value: Any) -> np.ndarray:
    """An array in a type that NumPy can save. A random key becomes its words, and `bfloat16` is widened."""
    if isinstance(value, jax.Array) and jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    return array.astype(float) if array.dtype.kind == "V" else array
