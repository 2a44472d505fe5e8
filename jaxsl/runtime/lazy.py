"""Things that wait until they are first used."""

import importlib
import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

Entry = TypeVar("Entry")


class LazyList(Generic[Entry]):
    """For fallbacks, which can cost more to prepare than the whole fast path takes to run."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        (self._start,) = itertools.tee(entries, 1)  # never advanced, so it keeps what its copies have computed

    def __iter__(self) -> Iterator[Entry]:
        return self._start.__copy__()  # pyright: ignore[reportAttributeAccessIssue]

    def __getitem__(self, index: int) -> Entry:
        return next(itertools.islice(self, index, None))

    def __bool__(self) -> bool:
        return any(True for _ in self)


class LazyModule:
    """Stands for a library that most calls do not need, and imports it when an attribute is read."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(importlib.import_module(self._name), attribute)


if TYPE_CHECKING:
    import optax as optax
else:
    optax = LazyModule("optax")
