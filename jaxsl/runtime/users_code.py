"""Tells users' functions and classes from jaxsl's own, which never change within a process."""

import functools
import sys
import types
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any

import equinox as eqx
import jax
import numpy as np

LIBRARIES = "jax.nn", "jax.numpy", "optax"
"""A function that one of these exports, such as `optax.adam`, is known by its name."""


class PlainData:
    """Marks a class of jaxsl's that may hold a user's objects, such as the names of columns, but never calls them."""


_DATA = (
    types.NoneType,
    types.EllipsisType,
    Number,
    np.generic,
    np.ndarray,
    np.dtype,
    jax.Array,
    str,
    bytes,
    range,
    PlainData,
)


def is_builtin(cls: type) -> bool:
    """Whether jaxsl defines this very class."""
    return cls.__module__.startswith("jaxsl.")


def library_name(function: Any) -> str | None:
    """Such as `"optax.adam"`, for a function that is exported by one of `LIBRARIES`."""
    name = getattr(function, "__name__", None)
    if not isinstance(name, str):
        return None
    exporting = (module for module in LIBRARIES if vars(sys.modules.get(module, types)).get(name) is function)
    return next((f"{module}.{name}" for module in exporting), None)


def users_code(thing: Any, path: str = "") -> list[str]:
    """The dotted paths of the functions and objects within `thing` that are neither data nor jaxsl's own."""
    return list(dict.fromkeys(_search(thing, path)))


def _search(thing: Any, path: str) -> Iterator[str]:
    if isinstance(thing, _DATA):
        return
    if isinstance(thing, Mapping | list | tuple):
        for part in thing.values() if isinstance(thing, Mapping) else thing:
            yield from _search(part, path)
    elif isinstance(thing, jax.tree_util.PyTreeDef):  # the classes and static fields of a flattened pytree
        cls, static = thing.node_data() or (type(None), None)
        yield from _search([cls, static, thing.children()], path)
    elif isinstance(thing, type):
        if issubclass(thing, eqx.Module) and not is_builtin(thing):
            yield _with_class(path, thing)
    elif is_builtin(type(thing)):
        for name, part in vars(thing).items():
            yield from _search(part, f"{path}.{name.lstrip('_')}".lstrip("."))
    elif not _is_known_function(thing):
        is_function = isinstance(thing, types.FunctionType | types.MethodType | functools.partial)
        yield (path or "a function") if is_function else _with_class(path, type(thing))


def _is_known_function(thing: Any) -> bool:
    # `functools.wraps` copies `__module__` from the function that it wraps, but not the globals.
    ours = isinstance(thing, types.FunctionType) and thing.__globals__.get("__name__", "").startswith("jaxsl.")
    return ours or library_name(thing) is not None


def _with_class(path: str, cls: type) -> str:
    return f"{path} ({cls.__name__})" if path else cls.__name__
