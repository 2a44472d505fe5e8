"""Advances all tasks of a study together, in segments short enough to report progress between them."""

import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np

from jaxsl.engine.chunks import cpu_cores
from jaxsl.engine.progress import Progress
from jaxsl.engine.runner import Task

_SEGMENT_SECONDS = 0.5
_LONGEST_SEGMENT = 2**24


def advance(tasks: Sequence[Task], replicates: int, seed: int, progress: bool | None) -> Iterator[int]:
    """Run the replicates in order, yielding how many are done after each segment."""
    done, length = 0, 1.0
    with ThreadPoolExecutor(cpu_cores()) as pool, closing(Progress(replicates, progress)) as bar:
        while done < replicates:
            quantum = math.lcm(*(task.quantum for task in tasks))
            numbers = np.arange(done, min(replicates, done + quantum * math.ceil(length / quantum)), dtype=np.uint32)
            began = time.perf_counter()
            for task in tasks:
                task.advance(numbers, seed, pool)
            rate = len(numbers) / (time.perf_counter() - began)
            done, length = done + len(numbers), min(rate * _SEGMENT_SECONDS, _LONGEST_SEGMENT)
            bar.update(done, rate)
            yield done
