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
    """Chains have chunks of different lengths, so a segment cannot end where all of theirs do.

    Each chain therefore stops at its last whole chunk, and takes up the rest in the next segment. No work is wasted,
    and which replicates share a chunk does not depend on the clock.
    """

    def __init__(self, chains: Sequence[Chain], done: Share, seed: int) -> None:
        self.done, self.rate = done, 0.0
        self._chains, self._seed = chains, seed
        self._reached = [done.stop] * len(chains)

    def advance(self, limit: int, seconds: float) -> None:
        """Run the next segment, which ends at replicate number `limit` at the latest, for about `seconds` at most."""
        length = min(max(self.rate * min(seconds, _SEGMENT_SECONDS), 1), _LONGEST_SEGMENT)
        quanta = [chain.quantum for chain in self._chains]
        quantum = max((quantum for quantum in quanta if quantum <= length), default=min(quanta))
        stop = min(limit, self.done.stop + self.done.shards * quantum * math.ceil(length / quantum))
        before, began = self.done.size, time.perf_counter()
        self._run_to(stop, whole_chunks=stop < limit)
        self.done = self.done._replace(stop=stop)
        self.rate = (self.done.size - before) / (time.perf_counter() - began)

    def catch_up(self) -> None:
        """Have every chain compute all that is `done`, before their tallies are read."""
        self._run_to(self.done.stop, whole_chunks=False)

    def _run_to(self, stop: int, whole_chunks: bool) -> None:
        shared = SharedDraws(chain.first_job for chain in self._chains)
        for i, (chain, start) in enumerate(zip(self._chains, self._reached, strict=True)):
            rest = (stop - start) % (chain.quantum * self.done.shards) if whole_chunks else 0
            if start < stop - rest:
                chain.advance(self.done._replace(start=start, stop=stop - rest), self._seed, shared)
                self._reached[i] = stop - rest
