"""Keeps a run's record on disk as it grows, and on SIGINT or SIGTERM."""

import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from jaxsl.engine.record import COLUMN_TYPES, Record, differences
from jaxsl.files import storage

LEAST_SECONDS = 2.0
_OVERHEAD = 0.02  # of the run's time


class Checkpoint:
    def __init__(self, path: storage.FilePath, blank: Record) -> None:
        self.path, self.saved = path, None
        for function in blank.identity.functions or ():  # computed now, so that no write is timed with a compilation
            _ = function.outputs
        self._due = time.monotonic() + LEAST_SECONDS
        if not os.path.exists(path):
            return
        saved = storage.read(path)
        if not isinstance(saved, Record):
            raise self.refusal(["it holds a fit"])
        if COLUMN_TYPES in blank.settings and COLUMN_TYPES not in saved.settings:
            # Before format 3, a file held no column types, and knew an estimator by its fits to other rows. Without
            # its fingerprints, the run checks it by computing a replicate again.
            settings = saved.settings | {COLUMN_TYPES: blank.settings[COLUMN_TYPES]}
            saved = replace(saved, settings=settings, identity=replace(saved.identity, functions=None))
        if found := differences(saved, blank):
            raise self.refusal(found)
        self.saved = saved

    def refusal(self, reasons: list[str]) -> ValueError:
        return ValueError(
            f"The checkpoint {self.path} is of another study (its value against this call's): {'; '.join(reasons)}. "
            "It was left as it is. Restore those settings, or choose another path."
        )

    def save(self, snapshot: Callable[[], Record], *, now: bool = False) -> None:
        """A write that fails must not end the run: a viewer may have the file open, or a disk be full for a while."""
        began = time.monotonic()
        if not now and began < self._due:
            return
        try:
            storage.write(self.path, snapshot())
        except OSError as error:
            sequel = "Keep the result with its save method." if now else "The run goes on, and will try again."
            warnings.warn(f"{error.strerror} {sequel}", stacklevel=2)
        ended = time.monotonic()
        self._due = ended + max(LEAST_SECONDS, (ended - began) / _OVERHEAD)


@contextmanager
def postponed_signals(active: bool) -> Iterator[list[int]]:
    """Collect SIGINT and SIGTERM in the list, and deliver them on leaving. A second one acts at once."""
    caught: list[int] = []
    previous: dict[int, Any] = {}

    def restore() -> None:
        while previous:
            signal.signal(*previous.popitem())

    def note(number: int, _frame: Any) -> None:
        caught.append(number)
        restore()

    if active and threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                previous[number] = signal.signal(number, note)
    try:
        yield caught
    finally:
        restore()
    for number in caught:
        signal.raise_signal(number)
