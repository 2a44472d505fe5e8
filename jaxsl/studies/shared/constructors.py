"""Sets a field of a model or a source for a grid, so that what a user's constructor derives from it follows."""

import dataclasses
import inspect
from typing import Any

import equinox as eqx
import jax

from jaxsl.core.trees import replace
from jaxsl.core.users_code import is_builtin


def with_field(module: Any, name: str, value: Any) -> Any:
    """What the constructor would build with this value; or an error, if that cannot be known."""
    if not _has_users_constructor(type(module)):
        return replace(module, **{name: value})
    fields = {field.name: field for field in dataclasses.fields(module)}
    parameters = inspect.signature(type(module)).parameters
    arguments = {key: getattr(module, key) for key in parameters if key in fields}
    if name in parameters and _rebuilds(module, arguments):
        return type(module)(**(arguments | {name: value}))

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
    """Whether these arguments give this very module. Functions that the constructor makes are new each time."""
    try:
        again = type(module)(**arguments)
    except TypeError:
        return False
    old, new = (jax.tree.leaves(list(vars(one).values())) for one in (module, again))
    return bool(eqx.tree_equal(*([leaf for leaf in leaves if _is_setting(leaf)] for leaves in (old, new))))


def _is_setting(leaf: Any) -> bool:
    return eqx.is_array_like(leaf) or isinstance(leaf, str)
