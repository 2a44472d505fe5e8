"""What a model, a source or a function would compute, as text that can be compared between runs.

A function is identified by its code and by the values that it reads from enclosing scopes and globals.
"""

import argparse
import contextlib
import dataclasses
import dis
import functools
import hashlib
import numbers
import os
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np

_LIBRARIES = {"jaxsl", "jax", "jaxlib", "optax", "equinox", "chex", "numpy", "scipy", "pandas", "sklearn"}
_MUTATORS = {"append", "add", "extend", "update", "insert", "setdefault"}
_DEEPEST = 12


def identity(name: str, thing: Any) -> dict[str, str]:
    """A line of text for `thing` and for each of its fields, by dotted path."""
    if isinstance(thing, eqx.Module):
        parts = {field.name.lstrip("_"): getattr(thing, field.name) for field in dataclasses.fields(thing)}
        own = {name: _name(type(thing)) + _hashed(type(thing))}
    elif isinstance(thing, Mapping):
        parts, own = thing, {name: repr(list(map(str, thing)))}
    else:
        text = _text(thing, ())
        label = getattr(thing, "__name__", "an array" if eqx.is_array(thing) else type(thing).__name__)
        return {name: text if len(text) <= 60 and not callable(thing) else f"{label} #{_digest(text)}"}
    return own | {path: text for key, part in parts.items() for path, text in identity(f"{name}.{key}", part).items()}


def behaviour(code: Any) -> str:
    """A digest of a function, or of the methods of a class."""
    return _digest(_text(code, ()))


def is_library(thing: Any) -> bool:
    module = thing.__name__ if isinstance(thing, types.ModuleType) else getattr(thing, "__module__", None) or ""
    if isinstance(thing, types.FunctionType):  # `functools.wraps` copies `__module__` from what it wraps
        module = thing.__globals__.get("__name__", "")
    return module.partition(".")[0] in _LIBRARIES | sys.stdlib_module_names


def _hashed(cls: type) -> str:
    return "" if is_library(cls) else f" #{behaviour(cls)}"


def _digest(content: Any) -> str:
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()[:16]


def _name(thing: Any) -> str:
    return getattr(thing, "__qualname__", None) or getattr(thing, "__name__", None) or type(thing).__qualname__


def _text(thing: Any, within: tuple[int, ...]) -> str:
    if isinstance(thing, np.generic):
        thing = thing.item()
    if thing is None or isinstance(thing, bool | int | float | complex | str | bytes | range | np.dtype):
        return repr(thing)
    if id(thing) in within or len(within) > _DEEPEST:
        return "..."
    inner = functools.partial(_text, within=(*within, id(thing)))
    if isinstance(thing, jax.Array) and jax.numpy.issubdtype(thing.dtype, jax.dtypes.prng_key):
        thing = jax.random.key_data(thing)
    if hasattr(thing, "__array__") and not isinstance(thing, type):
        array = np.asarray(thing, order="C")
        content = inner(array.tolist()) if array.dtype == object else array.reshape(-1).view(np.uint8).data
        return f"array of shape {array.shape} #{_digest(content)}"
    if isinstance(thing, Mapping):
        thing = list(thing.items())
    if isinstance(thing, list | tuple | set | frozenset):
        parts = list(map(inner, thing))
        return f"[{', '.join(parts if isinstance(thing, list | tuple) else sorted(parts))}]"
    return f"{_name(thing) if is_library(thing) else ''}({', '.join(map(inner, _ingredients(thing)))})"


def _ingredients(thing: Any) -> Iterator[Any]:
    """What decides the behaviour of an object that is not plain data."""
    if isinstance(thing, types.CodeType):
        yield from (thing.co_code, thing.co_consts, thing.co_names)
    elif isinstance(thing, functools.partial):
        yield from (thing.func, thing.args, thing.keywords)
    elif isinstance(thing, types.MethodType):
        yield from (thing.__func__, thing.__self__)
    elif isinstance(thing, property):
        yield thing.fget
    elif isinstance(thing, type):
        for cls in (cls for cls in thing.__mro__ if not is_library(cls)):
            yield {
                key: value
                for key, value in vars(cls).items()
                if key == "__call__" or not key.startswith(("__", "_abc"))
            }
    elif isinstance(thing, types.FunctionType) and not is_library(thing):
        yield from _reads(thing)  # a decorator's closure holds what it wraps
    elif (wrapped := getattr(thing, "__wrapped__", None)) is not None:
        yield wrapped
    elif isinstance(thing, types.FunctionType):
        yield from _reads(thing)
    elif isinstance(thing, argparse.Namespace | types.SimpleNamespace):
        yield vars(thing)
    elif isinstance(thing, os.PathLike | numbers.Number):
        yield str(thing)
    elif hasattr(thing, "get_params"):
        yield from (type(thing), thing.get_params(deep=False))
    elif not isinstance(thing, types.ModuleType) and (dataclasses.is_dataclass(thing) or not is_library(thing)):
        yield from (type(thing), getattr(thing, "__dict__", None))


def _reads(function: types.FunctionType) -> Iterator[Any]:
    code = function.__code__
    scope = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # a variable that is not assigned yet
            scope[name] = cell.cell_contents
    if is_library(function):  # an optax optimiser keeps its settings in closures
        yield scope
        return
    yield from (code, function.__defaults__, function.__kwdefaults__)
    steps = list(_instructions(code))
    words = {step.argval for step in steps if isinstance(step.argval, str)}
    read = [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]
    assigned = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    changed = set(_changed_in_place(steps))
    scope |= {name: function.__globals__[name] for name in read if name in function.__globals__}
    for name, value in scope.items():
        # What a function writes to, such as a log or a counter, is not one of its settings.
        if name not in assigned and not (name in changed and isinstance(value, list | set | dict)):
            own_module = isinstance(value, types.ModuleType) and not is_library(value)
            yield {word: vars(value)[word] for word in sorted(words) if word in vars(value)} if own_module else value


def _changed_in_place(steps: list[dis.Instruction]) -> Iterator[str]:
    """The names that code changes as in `log.append(...)` and `calls["n"] += 1`."""
    for i, step in enumerate(steps):
        following = [(later.opname, later.argval) for later in steps[i + 1 : i + 3]]
        if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and len(following) == 2:
            (first, method), (second, _) = following
            if (first in ("LOAD_ATTR", "LOAD_METHOD") and method in _MUTATORS) or second in ("STORE_SUBSCR", "COPY"):
                yield step.argval


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)
