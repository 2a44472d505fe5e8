"""Compiles in the background, so that the next program can be traced meanwhile, and Ctrl-C need not wait."""

import functools
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

import jax

from jaxsl.runtime import code_space
from jaxsl.runtime.cores import cpu_cores, thread_pool
from jaxsl.runtime.effort import Effort
from jaxsl.runtime.precision import full_precision

unfinished: set[Future] = set()


def compile_later(traced: Any, effort: Effort, platform: str) -> Future:
    code_space.make_room()
    lowered, options = traced.lower(), effort.options(traced.jaxpr.jaxpr if platform == "cpu" else None)

    def compile_now() -> Any:
        with full_precision():
            return lowered.compile(options)

    # Python finishes whatever is queued before it exits, so a queue would make an interrupted script linger.
    if len(running := unfinished.copy()) >= cpu_cores():
        wait(running, return_when=FIRST_COMPLETED)
    unfinished.add(future := thread_pool("compile").submit(compile_now))
    future.add_done_callback(unfinished.discard)
    return future


class Executable:
    """A program that may still be compiling, and the arrays that are always its first argument."""

    def __init__(self, future: Future, arrays: list[Any]) -> None:
        self._future, self._arrays = future, arrays

    @functools.cached_property
    def _compiled(self) -> Any:
        """Waits for the compiler, and copies the arrays to the devices."""
        compiled = self._future.result()
        # An array that the program never reads has no sharding, and is not worth copying.
        pairs = zip(self._arrays, compiled.input_shardings[0][0], strict=True)
        self._arrays = [array if sharding is None else jax.device_put(array, sharding) for array, sharding in pairs]
        return compiled

    def __call__(self, *arguments: Any) -> Any:
        compiled = self._compiled
        return compiled(self._arrays, *arguments)

    def memory_needed(self) -> int:
        _ = self._compiled  # here, before several threads call it
        return _temporary_bytes(self._future)


@functools.lru_cache(maxsize=1024)
def _temporary_bytes(future: Future) -> int:
    return future.result().memory_analysis().temp_size_in_bytes


code_space.caches.append(_temporary_bytes.cache_clear)
