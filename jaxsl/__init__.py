"""Fast, honest bias-variance studies and classical supervised learning on JAX."""

import ast
import functools
import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxsl.version import __version__ as __version__

if TYPE_CHECKING:
    from jaxsl.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """A name loads on first use, with only the modules that it needs. So `jaxsl --help` need not import JAX."""
    if name == "__all__":
        return sorted(_homes())
    if name not in _homes():
        raise AttributeError(f"module 'jaxsl' has no attribute {name!r}")
    if (home := _homes()[name]) == __name__:  # `__import__` would ask this function again
        return importlib.import_module(f"{home}.{name}")
    return getattr(__import__(home, fromlist=[name]), name)


def __dir__() -> list[str]:
    return [*_homes(), "__version__"]


@functools.cache
def _homes() -> dict[str, str]:
    """The module of each public name, read from the imports of `api.py` without running them."""
    statements = ast.parse(Path(__file__).with_name("api.py").read_bytes()).body
    imports = (statement for statement in statements if isinstance(statement, ast.ImportFrom))
    return {alias.name: str(line.module) for line in imports for alias in line.names}
