"""Runs each race in a new process, which makes its first call and its peak memory its own, and lets a budget end it."""

import multiprocessing
import os
import queue
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import sklearn

from benchmarks import machine
from benchmarks.speed_map.races import Figures, Race, measure, on_cpu

_OVER_BUDGET = 124  # an exit code
_PATIENCE = 10  # a deadlock uses no CPU time, so a stage also ends after this many budgets of wall time


class Workers:
    """On a CPU, each race has one core, as its peers do, and each core runs a race. A GPU runs one at a time.

    Args:
        budget: The most seconds for each call of jaxsl's, and for each peer.
    """

    def __init__(self, budget: float) -> None:
        os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1", OMP_PROC_BIND="false")
        # Importing takes longer than many races, so the processes are forked from one that has done it.
        self._context, self._budget = multiprocessing.get_context("forkserver"), budget
        self._context.set_forkserver_preload(["jaxsl.api", "benchmarks.speed_map.report", "adelie"])
        with ProcessPoolExecutor(1, self._context) as pool:  # asking JAX here would take the GPU's memory
            self.machine, uses_cpu = pool.submit(machine.name).result(), pool.submit(on_cpu).result()
        self._free_cores: queue.Queue[int | None] = queue.Queue()
        for core in os.sched_getaffinity(0) if uses_cpu and hasattr(os, "sched_getaffinity") else [None]:
            self._free_cores.put(core)

    def run(self, races: dict[str, Callable[[], Race]]) -> Iterator[tuple[str, Figures]]:
        """Each race's name and figures, as it ends."""
        pool = ThreadPoolExecutor(self._free_cores.qsize())
        try:
            names = {pool.submit(self._watch, race): name for name, race in races.items()}
            yield from ((names[future], future.result()) for future in as_completed(names))
        finally:
            pool.shutdown(cancel_futures=True)

    def _watch(self, race: Callable[[], Race]) -> Figures:
        core, (reading, writing) = self._free_cores.get(), self._context.Pipe(duplex=False)
        process = self._context.Process(target=_work, args=(race, core, self._budget, writing))
        process.start()
        writing.close()
        figures: Figures = {"machine": self.machine}
        with reading, suppress(EOFError):
            while True:
                figures |= reading.recv()
        process.join()
        self._free_cores.put(core)

        stage = figures.pop("stage", "setting up")
        if "outcome" in figures:
            return figures
        if process.exitcode in (_OVER_BUDGET, -signal.SIGALRM):
            return figures | {"outcome": "over budget", "reason": f"{stage} had not ended after {self._budget:g} s"}
        return figures | {"outcome": "failed", "reason": f"{stage} ended with exit code {process.exitcode}"}


def _work(race: Callable[[], Race], core: int | None, budget: float, pipe: "Connection[Any, Any]") -> None:
    if core is not None:
        os.sched_setaffinity(0, {core})  # before JAX starts its threads
    warnings.simplefilter("ignore")
    sklearn.set_config(assume_finite=True, skip_parameter_validation=True)
    np.random.seed(0)  # for the peers that draw random numbers
    deadline = time.process_time() + budget

    # A timer of CPU time would make that clock too coarse to time a peer, so a thread watches it.
    def watch_cpu_time() -> None:
        while time.process_time() < deadline:
            time.sleep(0.25)
        os._exit(_OVER_BUDGET)

    if on_cpu():
        threading.Thread(target=watch_cpu_time, daemon=True).start()
    for figures in measure(race()):
        pipe.send(figures)
        deadline = time.process_time() + budget
        # With no handler, the signal ends the process even inside compiled code.
        signal.setitimer(signal.ITIMER_REAL, budget * (_PATIENCE if on_cpu() else 1))
