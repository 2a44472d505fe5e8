"""Fast, honest bias-variance studies and classical supervised learning on JAX."""

from typing import TYPE_CHECKING, Any

from jaxsl.version import __version__ as __version__

if TYPE_CHECKING:
    from jaxsl.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """The public names live in `jaxsl.api` and load on first use, so that `jaxsl --help` need not import JAX."""
    if name.startswith("_") and name != "__all__":
        raise AttributeError(f"module 'jaxsl' has no attribute {name!r}")
    import importlib

    api = importlib.import_module("jaxsl.api")
    if name != "__all__" and name not in api.__all__:
        raise AttributeError(f"module 'jaxsl' has no attribute {name!r}")
    return getattr(api, name)


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), "__version__"]
