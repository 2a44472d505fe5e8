"""The file format: one `.npz` with a JSON header and no pickle.

The entry `header` is UTF-8 JSON: `{"format": "jaxsl", "version": 1, "libraries": {...}, "content": node}`. A node
is a JSON value, a list of nodes, or an object with one of these keys:

    array    the name of another entry
    float    "nan", "inf" or "-inf"
    tuple    a list of nodes
    dict     a list of [key, value] nodes
    class    the name of a class of jaxsl, with its "fields" by name
    function the name of a function of `jax.nn` or `jax.numpy`
    foreign  the name of anything else, which is not stored; with the "leaves" of a pytree

Class and field names are therefore part of the format. Renaming one needs a migration.
"""

import dataclasses
import enum
import glob
import json
import math
import os
import platform
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import equinox as eqx
import jax
import numpy as np

from jaxsl.version import __version__

FORMAT_VERSION = 1
_FUNCTIONS = {"jax.nn": jax.nn, "jax.numpy": jax.numpy}

FilePath = str | os.PathLike[str]


class _NotStored(ValueError, AttributeError):
    """Also an `AttributeError`, so that `hasattr` works on a `Foreign`."""


class Foreign(eqx.Module):
    """Stands for a user's function or class, which a file cannot hold."""

    name: str = eqx.field(static=True)
    leaves: list[Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise self._advice()

    def __getattr__(self, attribute: str) -> Any:
        raise self._advice()

    def _advice(self) -> _NotStored:
        name = vars(self).get("name")
        return _NotStored(f"This needs {name}, which a file cannot hold. Use jaxsl.load(path, model=the_model).")


def libraries() -> dict[str, str]:
    return {"jaxsl": __version__, "jax": jax.__version__, "numpy": np.__version__, "python": platform.python_version()}


def dump(content: Any, file: IO[bytes]) -> None:
    arrays: dict[str, Any] = {}
    header = {
        "format": "jaxsl",
        "version": FORMAT_VERSION,
        "libraries": libraries(),
        "content": _encode(content, arrays),
    }
    np.savez(file, header=np.array(json.dumps(header, allow_nan=False).encode()), **arrays)


def write(path: FilePath, content: Any) -> None:
    """Replace the file in one step, so that a crash or a full disk leaves the old one whole."""
    path = Path(path).resolve()
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with open(partial, "wb") as file:
            dump(content, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        raise OSError(error.errno, f"Cannot write {path}: {error.strerror}. An earlier file is unchanged.") from error
    finally:
        if partial.exists():
            partial.unlink()


def prepare(path: FilePath, argument: str) -> None:
    """Fail now if `write` would fail later, and clear what killed writers left behind."""
    path = Path(path).resolve()
    if path.is_dir():
        raise ValueError(f"{argument} must name a file, but {path} is a folder.")
    try:
        path.with_name(f".{path.name}.{os.getpid()}.partial").touch()
        for stale in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
            stale.unlink(missing_ok=True)
    except OSError as error:
        raise ValueError(f"{argument} {path} cannot be written: {error.strerror}. Choose another folder.") from error


def read(path: FilePath) -> Any:
    try:
        with open(path, "rb") as file:
            return parse(file, str(path))
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}.") from error


def parse(file: IO[bytes], name: str) -> Any:
    foreign = ValueError(f"{name} is not a file that jaxsl saved. Check the path.")
    if not b"PK".startswith(file.read(2)):
        raise foreign
    file.seek(0)
    try:
        with np.load(file, allow_pickle=False) as arrays:
            header = json.loads(arrays["header"].item()) if "header" in arrays else None
            ours = isinstance(header, dict) and header.get("format") == "jaxsl"
            if header and ours and header["version"] <= FORMAT_VERSION:
                return _decode(header["content"], arrays, _classes())
    except (zipfile.BadZipFile, EOFError, KeyError, TypeError, ValueError, NotImplementedError) as error:
        raise ValueError(f"{name} is truncated or damaged ({error}). Copy it again, or remove it.") from error
    if not header or not ours:
        raise foreign
    raise ValueError(
        f"{name} has format version {header['version']}, newer than the {FORMAT_VERSION} that jaxsl {__version__} "
        "reads. Upgrade jaxsl."
    )


def _encode(node: Any, arrays: dict[str, Any]) -> Any:
    def inner(node: Any) -> Any:
        return _encode(node, arrays)

    if isinstance(node, enum.Enum | np.generic):
        node = node.value if isinstance(node, enum.Enum) else node.item()
    if isinstance(node, float) and not math.isfinite(node):
        return {"float": repr(node)}
    if node is None or isinstance(node, bool | int | float | str):
        return node
    if eqx.is_array(node):
        arrays[name := f"array_{len(arrays)}"] = node.astype(str) if node.dtype == object else np.asarray(node)
        return {"array": name}
    if type(node) is list:
        return list(map(inner, node))
    if type(node) is tuple:
        return {"tuple": list(map(inner, node))}
    if isinstance(node, Mapping):
        return {"dict": [[inner(key), inner(value)] for key, value in node.items()]}
    if isinstance(node, Foreign):
        return {"foreign": node.name, "leaves": inner(node.leaves)}
    if type(node).__module__.startswith("jaxsl."):
        fields = node._asdict() if hasattr(node, "_asdict") else vars(node)
        return {"class": type(node).__name__, "fields": {name: inner(value) for name, value in fields.items()}}
    name = getattr(node, "__name__", type(node).__name__)
    for module, namespace in _FUNCTIONS.items():
        if getattr(namespace, name, None) is node:
            return {"function": f"{module}.{name}"}
    return {"foreign": name, "leaves": [inner(leaf) for leaf in jax.tree.leaves(node) if eqx.is_array(leaf)]}


def _decode(node: Any, arrays: Any, classes: dict[str, Any]) -> Any:
    def inner(node: Any) -> Any:
        return _decode(node, arrays, classes)

    match node:
        case list():
            return list(map(inner, node))
        case {"array": name}:
            return arrays[name]
        case {"float": text}:
            return float(text)
        case {"tuple": items}:
            return tuple(map(inner, items))
        case {"dict": pairs}:
            return {inner(key): inner(value) for key, value in pairs}
        case {"function": name}:
            return getattr(_FUNCTIONS[name.rpartition(".")[0]], name.rpartition(".")[2])
        case {"foreign": name, "leaves": leaves}:
            return Foreign(name, inner(leaves))
        case {"class": name, "fields": fields}:
            return _build(classes[name], {key: inner(value) for key, value in fields.items()})
    return node


def _build(cls: Any, fields: dict[str, Any]) -> Any:
    """Without running a constructor. A field that is newer than the file takes its default."""
    if issubclass(cls, tuple):
        return cls(**fields)
    result = object.__new__(cls)
    for field in dataclasses.fields(cls):
        has_default = field.default is not dataclasses.MISSING
        object.__setattr__(
            result, field.name, fields.get(field.name, field.default) if has_default else fields[field.name]
        )
    return result


def _classes() -> dict[str, Any]:
    """jaxsl's own records by name. A file can name nothing else."""
    return {cls.__name__: cls for cls in record_classes()}


def record_classes() -> list[type]:
    """The classes that a file can hold. Their names must be distinct."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("jaxsl.") and ".cli" not in name]
    found = [
        cls
        for module in modules
        for cls in vars(module).values()
        if isinstance(cls, type) and cls.__module__ == module.__name__
    ]
    return [cls for cls in found if dataclasses.is_dataclass(cls) or issubclass(cls, tuple)]
