"""A progress line on standard error, which works in a terminal and in a notebook."""

import sys
import threading
import time
from datetime import timedelta
from typing import Any, Self

from jaxsl.engine import compiling

_QUIET_SECONDS = 2.0
_REDRAW_SECONDS = 0.25
_WIDTH = 24
_drawing = threading.Lock()


class Progress:
    """A context within which the line is shown. It can be entered again, so a driver can start it before its run.

    With `show=None` it appears only where someone is watching, and only once the wait has proved long.
    """

    def __init__(self, total: int, show: bool | None) -> None:
        self._total, self._show, self._depth = total, show, 0

    def __enter__(self) -> Self:
        self._depth += 1
        if self._depth == 1:
            watched = "ipykernel" in sys.modules or sys.stderr.isatty()
            self._delay = 0.0 if self._show else _QUIET_SECONDS if self._show is None and watched else None
            self._start, self._line, self._closed = time.monotonic(), "", threading.Event()
            self._done, self._rate, self._running = 0, 0.0, False
            if self._delay is not None:  # the caller's thread is busy while a program is traced or compiled
                self._draw(self._closed)
                threading.Thread(target=self._keep_drawing, args=(self._closed,), daemon=True).start()
        return self

    def __exit__(self, *_: Any) -> None:
        self._depth -= 1
        if not self._depth:
            with _drawing:
                vars(self).pop("_closed").set()  # a result may hold this object, and an event cannot be pickled
                if self._line:
                    print(file=sys.stderr, flush=True)

    def begin(self, done: int) -> None:
        """The first programs are traced, and this many replicates were done before."""
        self._done, self._running = done, True

    def update(self, done: int, rate: float) -> None:
        self._done, self._rate = done, rate
        self._draw(self._closed)

    def _keep_drawing(self, closed: threading.Event) -> None:
        while not closed.wait(_REDRAW_SECONDS):
            self._draw(closed)

    def _draw(self, closed: threading.Event) -> None:
        with _drawing:
            elapsed = time.monotonic() - self._start
            if closed.is_set() or self._delay is None or elapsed < self._delay or not self._total:
                return
            filled = "#" * (_WIDTH * self._done // self._total)
            line = f"[{filled:.<{_WIDTH}}] {self._done:,}/{self._total:,} replicates, {self._status(elapsed)}"
            if (line := line.ljust(len(self._line))) != self._line:
                self._line = line
                print("\r" + line, end="", file=sys.stderr, flush=True)

    def _status(self, elapsed: float) -> str:
        if self._done < self._total and (compiling.unfinished or not self._running):
            return f"compiling, {elapsed:.0f} s so far"
        if not self._rate:
            return f"running, {elapsed:.0f} s so far"
        return f"{self._rate:,.0f}/s, {timedelta(seconds=round((self._total - self._done) / self._rate))} left"
