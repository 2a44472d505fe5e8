"""Keeps the CPU's cores busy with separate pieces of work."""

import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import scipy.linalg  # noqa: F401  (JAX calls SciPy's BLAS, which must be loaded to be found)
from threadpoolctl import ThreadpoolController

_ENTRIES_PER_THREAD = 2**20

_libraries = functools.cache(ThreadpoolController)
_lock, _limit = threading.Lock(), ExitStack()
_holders = 0


def cpu_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """BLAS's own threads would fight ours for the cores, and they spin on long after each call.

    The setting belongs to the whole process, so the last caller to leave restores it.
    """
    global _holders
    with _lock:
        if not _holders:
            _limit.enter_context(_libraries().limit(limits=1, user_api="blas"))
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _limit.close()


def side_by_side(function: Callable[[Any], Any], pieces: Iterable[Any]) -> list[Any]:
    with one_blas_thread(), ThreadPoolExecutor(cpu_cores()) as pool:
        return list(pool.map(function, pieces))


def over_rows(function: Callable[[np.ndarray], Any], x: np.ndarray) -> np.ndarray:
    """`function` of each of some runs of rows, stacked. The runs depend on the shape alone."""
    if x.size < 2 * _ENTRIES_PER_THREAD:
        return np.array([function(x)])
    return np.array(side_by_side(function, np.array_split(x, min(len(x), x.size // _ENTRIES_PER_THREAD))))
