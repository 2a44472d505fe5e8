"""A progress line on standard error, which works in a terminal and in a notebook."""

import sys
import time
from datetime import timedelta

_QUIET_SECONDS = 2.0
_WIDTH = 24


class Progress:
    """With `show=None` it appears only where someone is watching, and only once a run has proved long."""

    def __init__(self, total: int, show: bool | None) -> None:
        watched = "ipykernel" in sys.modules or sys.stderr.isatty()
        self._total, self._start, self._line = total, time.monotonic(), ""
        self._delay = 0.0 if show else _QUIET_SECONDS if show is None and watched else float("inf")

    def update(self, done: int, rate: float) -> None:
        if time.monotonic() - self._start < self._delay or not rate:
            return
        filled = _WIDTH * done // self._total
        left = timedelta(seconds=round((self._total - done) / rate))
        line = f"[{'#' * filled:.<{_WIDTH}}] {done:,}/{self._total:,} replicates, {rate:,.0f}/s, {left} left"
        self._line = line.ljust(len(self._line))
        print("\r" + self._line, end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._line:
            print(file=sys.stderr, flush=True)
