"""Sets a field of a model or a source for a grid, so that what a user's constructor derives from it follows."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Collection, Iterator
from typing import Any

import equinox as eqx
import jax

from jaxsl.runtime.pytrees import replace
from jaxsl.runtime.users_code import is_builtin


def with_field(module: Any, name: str, value: Any, swept: Collection[str]) -> Any:
    """What the constructor would build with this value, or an error if that cannot be known. The grid sets `swept`."""
    if not _has_users_constructor(type(module)):
        return replace(module, **{name: value})
    fields = {field.name: field for field in dataclasses.fields(module)}
    parameters = inspect.signature(type(module)).parameters
    arguments = {key: getattr(module, key) for key in parameters if key in fields}
    if name in parameters and _rebuilds(module, arguments):
        result = type(module)(**(arguments | {name: value}))
        for key in [key for key in arguments if key != name and key not in swept]:
            if parameters[key].default is inspect.Parameter.empty or parameters[key].default is arguments[key]:
                continue
            others = {other: held for other, held in arguments.items() if other != key}
            if _rebuilds(module, others) and not _rebuilds(result, others | {name: value}):
                raise ValueError(
                    f"The grid cannot set {name!r}: {key!r} holds what the constructor of {type(module).__name__} "
                    f"derives from {name!r}, so it is unclear whether it should follow or stay. Give a dict of "
                    f"instances by name, or put {key!r} in the grid too."
                )
        return result

    inherited = any(name in inspect.get_annotations(cls) for cls in type(module).__mro__ if is_builtin(cls))
    overrides_a_result = name not in parameters and (inherited or set(parameters) <= set(fields))
    if overrides_a_result or (len(fields) == 1 and name not in parameters):
        return replace(module, **{name: value})
    raise ValueError(
        f"The grid cannot set {name!r}: the constructor of {type(module).__name__} may derive other fields from it, "
        "and cannot be called again from the fields alone. Give a dict of instances by name, or keep each argument "
        "of the constructor in a field of the same name."
    )


def _has_users_constructor(cls: Any) -> bool:
    own = [base for base in cls.__mro__ if not is_builtin(base) and base not in (eqx.Module, object)]
    if any("__post_init__" in vars(base) for base in own):
        return True
    return not cls.__dataclass_params__.init and any("__init__" in vars(base) for base in own)


def _rebuilds(module: Any, arguments: dict[str, Any]) -> bool:
    """Whether these arguments give this very module."""
    try:
        again = type(module)(**arguments)
    except (TypeError, ValueError):
        return False
    return bool(eqx.tree_equal(*(list(_settings(list(vars(one).values()), [])) for one in (module, again))))


def _settings(tree: Any, seen: list[Any]) -> Iterator[Any]:
    """Its numbers and text. A function may be new each time, so it counts by its code and the values that it holds."""
    for leaf in jax.tree.leaves(tree):
        if eqx.is_array_like(leaf) or isinstance(leaf, str):
            yield leaf
        elif isinstance(leaf, functools.partial):
            yield from _settings([leaf.func, leaf.args, leaf.keywords], seen)
        elif any(leaf is outer for outer in seen):
            continue
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            yield from _settings([getattr(leaf, field.name, None) for field in dataclasses.fields(leaf)], [*seen, leaf])
        elif inspect.isfunction(leaf):
            yield leaf.__code__
            held = [cell.cell_contents for cell in leaf.__closure__ or () if cell != types.CellType()]
            yield from _settings([held, leaf.__defaults__, leaf.__kwdefaults__], [*seen, leaf])
