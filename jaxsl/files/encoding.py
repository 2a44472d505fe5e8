"""Turns results into JSON and named arrays, and back. Decoding builds only what `names.py` lists, and runs no code.

A node is a JSON value, a list of nodes, or an object with one of these keys:

    array     the name of an array
    key       an array node with the words of a random key, and its "generator"
    float     "nan", "inf" or "-inf"
    date      in ISO 8601, with a time of day if it has one
    tuple     a list of nodes
    dict      a list of [key, value] nodes
    class     a saved name, with its "fields" by their saved names
    function  the full name of a function of `jax.nn`, `jax.numpy` or `optax`
    foreign   the name of anything else, which is not stored; with the "leaves" of a pytree
"""

import dataclasses
import datetime
import enum
import importlib
import math
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxsl.files.identity import Identity, libraries
from jaxsl.files.names import NAMES, build, saved_fields, saved_name
from jaxsl.runtime.traces import as_numpy
from jaxsl.runtime.users_code import LIBRARIES, library_name


class UnknownName(Exception):
    """A class or a field that a later jaxsl has added."""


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


@dataclasses.dataclass
class Codec:
    """Encoding fills in the fields, and decoding reads them."""

    arrays: Any = dataclasses.field(default_factory=dict)
    versions: dict[str, str] = dataclasses.field(default_factory=libraries)

    def encode(self, node: Any) -> Any:
        if isinstance(node, enum.Enum | np.generic):
            node = node.value if isinstance(node, enum.Enum) else node.item()
        if isinstance(node, float) and not math.isfinite(node):
            return {"float": repr(node)}
        if node is None or isinstance(node, bool | int | float | str):
            return node
        if isinstance(node, datetime.date):
            return {"date": node.isoformat()}
        if eqx.is_array(node):
            return self._encode_array(node)
        if type(node) is list:
            return list(map(self.encode, node))
        if type(node) is tuple:
            return {"tuple": list(map(self.encode, node))}
        if isinstance(node, Mapping):
            return {"dict": [[self.encode(key), self.encode(value)] for key, value in node.items()]}
        if isinstance(node, Foreign):
            return {"foreign": node.name, "leaves": self.encode(node.leaves)}
        if isinstance(node, Identity):
            self.versions = node.versions
        if name := saved_name(type(node)):
            return {
                "class": name,
                "fields": {key: self.encode(v) for key, v in saved_fields(NAMES[name], node).items()},
            }
        if name := library_name(node):
            return {"function": name}
        leaves = [self.encode(leaf) for leaf in jax.tree.leaves(node) if eqx.is_array(leaf)]
        return {"foreign": getattr(node, "__name__", type(node).__name__), "leaves": leaves}

    def _encode_array(self, array: Any) -> Any:
        self.arrays[name := f"array_{len(self.arrays)}"] = (
            array.astype(str) if array.dtype == object else as_numpy(array)
        )
        if jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key):
            return {"key": {"array": name}, "generator": str(jax.random.key_impl(array))}
        return {"array": name}

    def decode(self, node: Any) -> Any:
        match node:
            case list():
                return list(map(self.decode, node))
            case {"array": name}:
                return self.arrays[name]
            case {"key": words, "generator": generator}:
                return jax.random.wrap_key_data(self.decode(words), impl=generator)
            case {"float": text}:
                return float(text)
            case {"date": text}:
                return (datetime.datetime if "T" in text else datetime.date).fromisoformat(text)
            case {"tuple": items}:
                return tuple(map(self.decode, items))
            case {"dict": pairs}:
                return {self.decode(key): self.decode(value) for key, value in pairs}
            case {"function": full_name}:
                module, _, name = full_name.rpartition(".")
                exported = vars(importlib.import_module(module)) if module in LIBRARIES else {}
                return exported.get(name) or Foreign(full_name, [])
            case {"foreign": name, "leaves": leaves}:
                return Foreign(name, self.decode(leaves))
            case {"class": name, "fields": fields}:
                return self._decode_instance(name, fields)
        return node

    def _decode_instance(self, name: str, fields: dict[str, Any]) -> Any:
        if name not in NAMES:
            raise UnknownName(name)
        if unknown := set(fields) - set(NAMES[name].attributes()):
            raise UnknownName(f"{name}.{min(unknown)}")
        thing = build(NAMES[name], {key: self.decode(value) for key, value in fields.items()})
        return dataclasses.replace(thing, versions=self.versions) if isinstance(thing, Identity) else thing


def without_users_code(model: Any) -> Any:
    """A model with an empty `Foreign` for each object of the user's.

    Such an object may hold data. A file has no use for them, as the object must be given again in any case.
    """

    def is_foreign(node: Any) -> bool:
        return not (type(node) in (list, tuple, dict) or saved_name(type(node)))

    def emptied(node: Any) -> Any:
        if eqx.is_array(node) or not any(map(eqx.is_array, jax.tree.leaves(node))):
            return node
        return Foreign(node.name if isinstance(node, Foreign) else type(node).__name__, [])

    return jax.tree.map(emptied, model, is_leaf=is_foreign)


def survives_saving(value: Any) -> bool:
    codec = Codec()
    return bool(codec.decode(codec.encode(value)) == value)
