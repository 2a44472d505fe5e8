"""A list whose entries are computed when they are first reached."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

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
