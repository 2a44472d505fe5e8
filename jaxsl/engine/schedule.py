"""Advances all chains of a study together, in segments short enough to report, save or stop between them."""

import math
import time
from collections.abc import Sequence

from jaxsl.engine.record import Share
from jaxsl.engine.runner import Chain
from jaxsl.engine.stepwise import SharedDraws

_SEGMENT_SECONDS = 0.5
_LONGEST_SEGMENT = 2**24


class Schedule:
    def __init__(self, chains: Sequence[Chain], done: Share, seed: int) -> None:
        self.done, self.rate = done, 0.0
        self._chains, self._seed = chains, seed

    def advance(self, limit: int, seconds: float) -> None:
        """Run the next segment, which ends at replicate number `limit` at the latest, for about `seconds` at most."""
        quantum = math.lcm(*(chain.quantum for chain in self._chains))
        length = min(max(self.rate * min(seconds, _SEGMENT_SECONDS), 1), _LONGEST_SEGMENT)
        stop = min(limit, self.done.stop + self.done.shards * quantum * math.ceil(length / quantum))
        numbers, began = self.done._replace(start=self.done.stop, stop=stop).numbers(), time.perf_counter()
        shared = SharedDraws(chain.first_job for chain in self._chains)
        for chain in self._chains:
            chain.advance(numbers, self._seed, shared)
        self.done, self.rate = self.done._replace(stop=stop), len(numbers) / (time.perf_counter() - began)
