"""Which replicates a study runs, where its checkpoint is, and when it stops."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import jax

from jaxsl.data.checks import check_real, check_seed, check_whole
from jaxsl.engine.job import NO_REPLICATE
from jaxsl.engine.progress import Progress
from jaxsl.engine.record import Share
from jaxsl.files import storage

_FIRST_TEST = 256


class RunOptions:
    """The arguments that all studies share, checked.

    Attributes:
        share, size: The replicates that fall to this process, and their number.
        path, own_path: The checkpoint of the whole run, and that of this process's part. Mostly they are one.
    """

    def __init__(
        self,
        replicates: int,
        seed: int,
        chunk_size: int | None,
        progress: bool | None,
        checkpoint: storage.FilePath | None = None,
        rtol: float | None = None,
        max_seconds: float | None = None,
        shard: tuple[int, int] | None = None,
        fewest: int = 2,
    ) -> None:
        self.replicates = check_whole("replicates", replicates, low=fewest, high=NO_REPLICATE)
        self.seed = check_seed(seed)
        self.chunk_size = None if chunk_size is None else check_whole("chunk_size", chunk_size, low=1)
        for name, value in ("rtol", rtol), ("max_seconds", max_seconds):
            if value is not None:
                check_real(name, value, low=0, strict=True)
        self.rtol, self.deadline = rtol, time.monotonic() + (max_seconds or math.inf)
        self.share = _share(shard, rtol)
        self.size = self.share._replace(stop=self.replicates).size
        self.progress = Progress(self.size, progress if jax.process_index() == 0 else False)
        self.path = self.own_path = checkpoint
        if checkpoint is not None:
            if not isinstance(checkpoint, str | os.PathLike):
                raise ValueError(f"checkpoint must be a path, got {checkpoint!r}.")
            if jax.process_count() > 1:
                path = Path(checkpoint)
                self.own_path = path.with_stem(f"{path.stem}.{jax.process_index()}-of-{jax.process_count()}")
            self.reserve_paths().close()  # to refuse a bad path before any work

    def reserve_paths(self) -> ExitStack:
        paths = {self.own_path, self.path if jax.process_index() == 0 else None}
        with ExitStack() as locks:
            for path in filter(None, paths):
                locks.enter_context(storage.reserved(path, "checkpoint"))
            return locks.pop_all()

    def goals(self, reached: int) -> Iterator[int]:
        """`rtol` is tested at fixed counts, so where a run stops depends on neither chunks nor timing."""
        goal = _FIRST_TEST
        while self.rtol is not None and goal < self.replicates:
            if goal >= reached:
                yield goal
            goal *= 2
        yield self.replicates


def _share(shard: Any, rtol: float | None) -> Share:
    if shard is None:
        return Share(jax.process_index(), jax.process_count(), 0, 0)
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise ValueError(f"shard must be a pair (i, n) with i from 0, got {shard!r}.")
    if rtol is not None or jax.process_count() > 1:
        raise ValueError("shard cannot be combined with rtol, nor with jax.distributed: both need the whole run.")
    shards = check_whole("The number of shards", shard[1], low=1)
    return Share(check_whole("The shard, counted from 0,", shard[0], high=shards - 1), shards, 0, 0)
