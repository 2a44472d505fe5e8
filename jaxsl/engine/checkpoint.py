"""Keeps a run's record on disk as it grows, and on SIGINT or SIGTERM, and checks one that is resumed."""

import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxsl.engine.record import COLUMN_TYPES, Record, Share, differences
from jaxsl.engine.tallies import GROUPS, Largest
from jaxsl.files import storage

LEAST_SECONDS = 2.0
_OVERHEAD = 0.02  # of the run's time
_TOLERANCE = {"float64": 1e-6, "float32": 1e-2}  # another machine rounds otherwise, and an iterative fit magnifies that
_ENOUGH = 32  # replicates to compute again


class Checkpoint:
    """The file of one run. `saved` is the record that it held at the start, which must be of the study `blank`."""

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


def stored_replicates_agree(saved: Record, compute: Callable[[list[Share]], Record]) -> bool:
    """Check a record against the present code, by computing again some replicates whose values it holds.

    `compute` gives the record of some replicates. True also if `saved` holds no replicate's values.
    """
    if not saved.replicates:
        return True
    first, tolerance = saved.shares[0].first, _TOLERANCE[saved.settings.get("dtype", "float64")]
    if jax.tree.leaves(saved.kept):
        pairs = zip(jax.tree.leaves(saved.kept), jax.tree.leaves(compute([_only(first)]).kept), strict=True)
        return all(_close(old[0], new[0], tolerance) for old, new in pairs)

    # Each cell keeps the worst replicate of each group. Among the replicates so kept, it is the worst again.
    # A corrected fault may spare some replicates, so groups are taken until there are enough to show it.
    stored, groups, numbers = _worst(saved), [], set()
    while len(numbers) < _ENOUGH and len(groups) < GROUPS:
        groups.append(group := len(groups))
        numbers |= {int(number) for worst in stored for number in worst.replicate[group][worst.found[group]]}
    if not numbers:
        return True
    again = _worst(compute([_only(number) for number in sorted(numbers)]))
    return all(
        _close(old.score[group, cell], new.score[group, cell], tolerance)
        and (
            old.replicate[group, cell] != new.replicate[group, cell]  # a tie, which rounding settles
            or _close(old.values[group, cell], new.values[group, cell], tolerance)
        )
        for old, new in zip(stored, again, strict=True)
        for group in groups
        for cell in np.flatnonzero(old.found[group])
    )


def _only(number: int) -> Share:
    return Share(0, 1, number, number + 1)


def _worst(record: Record) -> list[Largest]:
    nodes = jax.tree.leaves(record.tallies, is_leaf=lambda node: isinstance(node, Largest))
    return [node for node in nodes if isinstance(node, Largest)]


def _close(old: Any, new: Any, tolerance: float) -> bool:
    old, new = np.asarray(old, float), np.asarray(new, float)
    scale = np.abs(old[np.isfinite(old)]).max(initial=0)
    return np.allclose(old, new, rtol=0, atol=tolerance * scale + 1e-20, equal_nan=True)
