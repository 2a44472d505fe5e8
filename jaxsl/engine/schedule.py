"""Advances all tasks of a study together, in segments short enough to report, save or stop between them."""

import math
import time
from collections.abc import Sequence

from jaxsl.engine.record import Share
from jaxsl.engine.runner import Task

_SEGMENT_SECONDS = 0.5
_LONGEST_SEGMENT = 2**24


class Schedule:
    def __init__(self, tasks: Sequence[Task], done: Share, seed: int) -> None:
        self.done, self.rate = done, 0.0
        self._tasks, self._seed = tasks, seed

    def advance(self, limit: int, seconds: float) -> None:
        """Run the next segment, which ends at replicate number `limit` at the latest, for about `seconds` at most."""
        quantum = math.lcm(*(task.quantum for task in self._tasks))
        length = min(max(self.rate * min(seconds, _SEGMENT_SECONDS), 1), _LONGEST_SEGMENT)
        stop = min(limit, self.done.stop + self.done.shards * quantum * math.ceil(length / quantum))
        numbers, began = self.done._replace(start=self.done.stop, stop=stop).numbers(), time.perf_counter()
        for task in self._tasks:
            task.advance(numbers, self._seed)
        self.done, self.rate = self.done._replace(stop=stop), len(numbers) / (time.perf_counter() - began)
