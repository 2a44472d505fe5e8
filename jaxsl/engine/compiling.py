"""Compiles in the background, so that the next function can be traced meanwhile, and Ctrl-C need not wait."""

import functools
from collections.abc import Hashable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, PyTree

from jaxsl.runtime import code_space
from jaxsl.runtime.cores import cpu_cores, thread_pool
from jaxsl.runtime.effort import Effort, computed_arrays
from jaxsl.runtime.precision import full_precision
from jaxsl.runtime.pytrees import join, signature, split
from jaxsl.runtime.rewriting import rewritten_for


class Compiled(NamedTuple):
    function: jax.stages.Compiled
    temporary_bytes: int


unfinished: set[Future[Compiled]] = set()
"""The compilations that are under way."""


def compile_later(traced: jax.stages.Traced, effort: Effort, platform: str) -> Future[Compiled]:
    """Start compiling in another thread. It waits only if every core is already compiling."""
    code_space.make_room()
    lowered, options = traced.lower(), effort.options(traced.jaxpr.jaxpr if platform == "cpu" else None)

    def compile_now() -> Compiled:
        with full_precision():  # these settings are local to a thread
            function: Any = lowered.compile(options)
        return Compiled(function, function.memory_analysis().temp_size_in_bytes)

    # Python finishes whatever is queued before it exits, so a queue would make an interrupted script linger.
    if len(running := unfinished.copy()) >= cpu_cores():
        wait(running, return_when=FIRST_COMPLETED)
    unfinished.add(future := thread_pool("compile").submit(compile_now))
    future.add_done_callback(unfinished.discard)
    return future


class Executable:
    """A function that may still be compiling, and the arrays that are always its first argument."""

    def __init__(self, future: Future[Compiled], arrays: list[Array]) -> None:
        self._future, self._arrays = future, arrays

    @functools.cached_property
    def compiled(self) -> Compiled:
        """Waits for the compiler, and copies the arrays to the devices. Read it before several threads call this."""
        compiled = self._future.result()
        # An array that the function never reads has no sharding, and is not worth copying.
        pairs = zip(self._arrays, compiled.function.input_shardings[0][0], strict=True)
        self._arrays = [array if sharding is None else jax.device_put(array, sharding) for array, sharding in pairs]
        return compiled

    def __call__(self, *arguments: PyTree) -> PyTree:
        function = self.compiled.function  # first, because it replaces the arrays
        return function(self._arrays, *arguments)


Call = tuple[Any, ...]
"""A function, and then the pytrees that are its first arguments."""


class Trace(NamedTuple):
    """A traced function, and what one call of it costs."""

    traced: jax.stages.Traced
    outputs: PyTree
    """Their shapes."""
    work: int
    operations: int
    largest: int
    """Bytes in the largest array."""


class Part:
    """A `call`, traced for further arguments with the shapes `inputs`. `device` must be JAX's default CPU.

    Tracing reveals what it costs, so the caller can still decide not to compile it. Parts that differ only in the
    values of their arrays share one trace and one compilation, also across studies.
    """

    def __init__(self, call: Call, inputs: PyTree, device: Any) -> None:
        leaves, structure = jax.tree.flatten(inputs)
        self._arrays = split(call)[0]
        self._key = signature(call), structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves), device
        self.trace = _trace(self._key)

    def compile(self, calls: float) -> Executable:
        """Optimise it as far as this many calls repay."""
        effort = Effort.for_work(self.trace.work * calls, self.trace.operations)
        return Executable(_compile(self._key, effort), self._arrays)


def abstract(shapes: Iterable[tuple[Any, ...]]) -> list[jax.ShapeDtypeStruct]:
    """Stand-ins to trace with, from pairs of a shape and a dtype."""
    return [jax.ShapeDtypeStruct(*shape) for shape in shapes]


@functools.lru_cache(maxsize=1024)
def _trace(key: tuple[Any, ...]) -> Trace:
    (skeleton, own_shapes), structure, input_shapes, device = key

    def part(arrays: list[Array], *inputs: PyTree) -> PyTree:
        function, *first = join(arrays, skeleton)
        return function(*first, *inputs)

    inputs = jax.tree.unflatten(structure, abstract(input_shapes))
    traced = jax.jit(rewritten_for(device.platform, part)).trace(abstract(own_shapes), *inputs)
    computed = list(computed_arrays(traced.jaxpr.jaxpr))
    largest = max((array.bytes for array in computed), default=0)
    return Trace(traced, traced.out_info, sum(array.work for array in computed), len(computed), largest)


@functools.lru_cache(maxsize=1024)
def _compile(key: tuple[Hashable, ...], effort: Effort) -> Future[Compiled]:
    return compile_later(_trace(key).traced, effort, "cpu")


code_space.caches += [_trace.cache_clear, _compile.cache_clear]
