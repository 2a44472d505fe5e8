"""The table of fast paths, by the model's exact type. A subclass is not in it, so its own `train` fits it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from jaxsl.fitters.base import Fitter, Survey

Prepare = TypeVar("Prepare", bound=Callable[..., Iterable[Fitter]])


class FastPath(NamedTuple):
    fitters: Callable[[Sequence[Any], Survey], Iterable[Fitter]]
    """From a group of bound models and the survey to the fitters that apply, fastest first. There may be none.

    As a generator, it prepares a fallback only when a training set reaches it.
    """
    sweeps: tuple[str, ...]
    """The fields, by dotted path, in which the models of a group may differ. They agree in all others."""
    for_any_source: bool = False
    """Whether it also serves a user's subclass of `Resampled`, whose survey may not be like its training sets."""
    extras: tuple[str, ...] = ()
    """The values of `Survey.extra` that it can serve."""


FAST_PATHS: dict[type, FastPath] = {}


def fast_path(
    model_type: type, sweeps: tuple[str, ...] = (), for_any_source: bool = False, extras: tuple[str, ...] = ()
) -> Callable[[Prepare], Prepare]:
    """A decorator that enters a function in the table. `groups.py` imports every file of this folder."""

    def enter(fitters: Prepare) -> Prepare:
        FAST_PATHS[model_type] = FastPath(fitters, sweeps, for_any_source, extras)
        return fitters

    return enter
