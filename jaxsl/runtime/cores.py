"""Keeps the CPU's cores busy with separate pieces of work."""

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

_ENTRIES_PER_THREAD = 2**20

_limiting = threading.Lock()
_this_thread = threading.local()


def cpu_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _libraries(has_scipy: bool) -> ThreadpoolController:
    """Those that are loaded. SciPy brings its own BLAS, and JAX imports it when a program first needs LAPACK."""
    return ThreadpoolController()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """BLAS's own threads would fight ours for the cores, and they spin on long after each call.

    The setting belongs to the whole process, and threadpoolctl lets only the thread that changed it change it back.
    So one caller at a time sets and restores it, and callers that come meanwhile leave it alone.
    """
    if not _limiting.acquire(blocking=False):
        yield
        return
    try:
        with _libraries("scipy.linalg" in sys.modules).limit(limits=1, user_api="blas"):
            yield
    finally:
        _limiting.release()


def thread_pool(purpose: str) -> ThreadPoolExecutor:
    """A thread for each core."""
    return _pool(purpose, cpu_cores(), os.getpid())


@functools.cache
def _pool(purpose: str, workers: int, process: int) -> ThreadPoolExecutor:
    """One for each process, because a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(workers, f"jaxsl-{purpose}", initializer=lambda: setattr(_this_thread, "in_pool", True))


def side_by_side(function: Callable[[Any], Any], pieces: Iterable[Any]) -> list[Any]:
    """`function` of each piece, in order. No piece is still running when this returns or raises."""
    if hasattr(_this_thread, "in_pool"):  # workers that wait for their own pool could wait for ever
        return list(map(function, pieces))
    with one_blas_thread():
        pool, futures = thread_pool("work"), []
        try:
            futures.extend(pool.submit(function, piece) for piece in pieces)
            return [future.result() for future in futures]
        finally:
            wait([future for future in futures if not future.cancel()])


def over_rows(function: Callable[[np.ndarray], Any], x: np.ndarray) -> np.ndarray:
    """`function` of each of some runs of rows, stacked. The runs depend on the shape alone."""
    if x.size < 2 * _ENTRIES_PER_THREAD:
        return np.array([function(x)])
    return np.array(side_by_side(function, np.array_split(x, min(len(x), x.size // _ENTRIES_PER_THREAD))))
