"""Checks the shapes and dtypes in jaxsl's jaxtyping annotations on every call that the tests make.

Whether an array is NumPy's or JAX's is left to pyright: the pure layer takes both.
"""

import functools
import importlib
import inspect
import pkgutil
import re
import types
import typing

import jaxtyping

import jaxsl


def is_shape(annotation):
    return isinstance(annotation, type) and issubclass(annotation, jaxtyping.AbstractArray)


def has_shape(annotation):
    return is_shape(annotation) or any(map(has_shape, typing.get_args(annotation)))


@functools.cache
def for_any_array(dtype, axes):
    return dtype[typing.Any, axes]


def has_its_shape(array, annotation):
    try:
        return isinstance(array, for_any_array(annotation.dtype, annotation.dim_str))
    except jaxtyping.AnnotationError:  # an axis such as `q+1`, with no `q` before it, counts as a name of its own
        return isinstance(array, for_any_array(annotation.dtype, re.sub(r"[-+]", "_", annotation.dim_str)))


def agrees(value, annotation):
    """A value that is no array, such as a list that the function converts, agrees with anything."""
    parts, origin = typing.get_args(annotation), typing.get_origin(annotation)
    if is_shape(annotation):
        return not hasattr(value, "dtype") or has_its_shape(value, annotation)
    if origin in (typing.Union, types.UnionType) and (options := list(filter(has_shape, parts))):
        return any(agrees(value, option) for option in options)
    if origin is tuple and isinstance(value, tuple) and ... not in parts:
        return all(map(agrees, value, parts))
    return True


def checked(function):
    signature = inspect.signature(function)

    def call(*args, **kwargs):
        result = function(*args, **kwargs)  # first, so that jaxsl's own error for a bad shape is the one that is seen
        values = signature.bind(*args, **kwargs).arguments | {"return": result}
        with jaxtyping.jaxtyped("context"):
            for name, annotation in function.__annotations__.items():
                if not agrees(values.get(name), annotation):
                    found = {
                        key: f"{value.dtype}{value.shape}" for key, value in values.items() if hasattr(value, "shape")
                    }
                    raise TypeError(f"{function.__qualname__}: {name} is not {annotation}; the arrays are {found}")
        return result

    # jaxsl tells its own functions from a user's by the name in their globals.
    as_its_own = types.FunctionType(
        call.__code__, globals() | {"__name__": function.__module__}, closure=call.__closure__
    )
    return functools.wraps(function)(as_its_own)


def install():
    """Replace each annotated function in every module and class that holds it. Returns their number."""
    names = [module.name for module in pkgutil.walk_packages(jaxsl.__path__, "jaxsl.") if "__main__" not in module.name]
    modules = [importlib.import_module(name) for name in names]
    classes = {cls for module in modules for cls in vars(module).values() if inspect.isclass(cls)}
    wrappers = {}
    for owner in [*modules, *(cls for cls in classes if cls.__module__.startswith("jaxsl."))]:
        for name, member in list(vars(owner).items()):
            ours = inspect.isfunction(member) and member.__module__.startswith("jaxsl.") and name != "__init__"
            if ours and any(map(has_shape, member.__annotations__.values())):
                setattr(owner, name, wrappers.setdefault(member, checked(member)))
    return len(wrappers)
