"""A job as several small programs, for a short run on a CPU: the keys, each draw, the outputs and the tallies.

Here the wait is for the compiler. Small programs compile side by side, each with the effort that its own work
deserves, and most are the same for every model and fallback of a study, so they compile once.
"""

import functools
from collections import Counter
from collections.abc import Hashable, Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jaxsl.engine.chunks import Chunk
from jaxsl.engine.compiling import Executable, compile_later
from jaxsl.engine.job import NO_REPLICATE, Job, Outcome, chunk_keys
from jaxsl.engine.numbers import Numbers
from jaxsl.engine.tallies import Tallies, merge
from jaxsl.runtime import code_space
from jaxsl.runtime.effort import Effort, computed_arrays
from jaxsl.runtime.memory import host_memory
from jaxsl.runtime.pytrees import join, replace, signature, split
from jaxsl.runtime.workarounds import without_deadlock

_MOST_SHARED_BYTES = 2**27

Step = tuple[Any, ...]
"""A function, and then the pytrees that are its first arguments."""


class _Trace(NamedTuple):
    traced: Any
    outputs: Any
    """Their shapes."""
    work: int
    operations: int
    largest: int
    """Bytes in the largest array."""


class SharedDraws:
    """What has been drawn in one segment, for the other `jobs` that draw the same. It stops growing when full."""

    def __init__(self, jobs: Iterable[Job] = ()) -> None:
        takers = Counter(id(draw) for job in jobs for draw in (None, *job.draws))  # `None` stands for the keys
        self._shared = {draw for draw, count in takers.items() if count > 1}
        self._room = min(_MOST_SHARED_BYTES, host_memory() // 8) if self._shared else 0
        self._drawn: dict[Hashable, Any] = {}

    def draw(self, job: Job, programs: list[Executable], seed: int, numbers: np.ndarray) -> Any:
        """`programs` give the keys, and then each of the job's draws."""
        drawn, key = (np.int64(seed), numbers), numbers.tobytes()
        for draw, program in zip((None, *job.draws), programs, strict=True):
            if (key := (key, id(draw))) in self._drawn:
                drawn = self._drawn[key]
                continue
            drawn = program(drawn)
            if id(draw) in self._shared and self._room > 0:
                self._drawn[key] = drawn
                self._room -= sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(drawn))
        return drawn


class Stepwise:
    """Making one only traces the job, which reveals its `work` and `largest` array for a chunk. Then call `compile`.

    A fallback has a smaller chunk than the `first` job of its chain. It fills that one's chunk up and calls its draws,
    which wastes a little time on the few replicates that get so far, and saves compiling them again.
    """

    most_chunks = 1

    def __init__(self, job: Job, chunk: Chunk, device: Any, first: "Stepwise | None" = None) -> None:
        self.job, self.chunk, self._steps = job, chunk, [(_keys,), *_steps(job)]
        self._first = first if first and first.chunk.size >= chunk.size else None
        self._drawn_at_once = (self._first or self).chunk.size
        numbers = jax.ShapeDtypeStruct(tuple(chunk), np.uint32)
        value: Any = jax.ShapeDtypeStruct((), np.int64), jax.ShapeDtypeStruct((self._drawn_at_once,), np.uint32)
        self._trace_keys: list[tuple[Hashable, ...]] = []
        for step in self._steps:
            if step[0] is _compute:
                step = (*step, self._drawn_at_once)
            inputs = (value, numbers) if step[0] in (_compute, _tally) else (value,)
            self._trace_keys.append((signature(step), _flattened(inputs), device))
            value = _trace(*self._trace_keys[-1]).outputs
        traces = [_trace(*key) for key in self._trace_keys]
        self.work, self.largest = sum(trace.work for trace in traces), max(trace.largest for trace in traces)
        self.operations = max(trace.operations for trace in traces)
        self.empty = jax.tree.map(lambda shape: np.zeros(shape.shape, shape.dtype), value)

    def compile(self, replicates: float, uses: Counter[Hashable]) -> None:
        """`uses` is from `count_uses`, for all the jobs of the study."""

        def program(step: Step, key: tuple[Hashable, ...]) -> Executable:
            trace, calls = _trace(*key), max(replicates / self.chunk.size, 1) * max(uses[signature(step)], 1)
            return Executable(_compile(key, Effort.for_work(trace.work * calls, trace.operations)), split(step)[0])

        *draws, compute, tally = zip(self._steps, self._trace_keys, strict=True)
        self._compute = program(*compute)  # it takes longest, so it starts first
        self._draws = self._first._draws if self._first else [program(*draw) for draw in draws]
        self._tally = program(*tally)

    def memory_needed(self) -> int:
        return max(program.memory_needed() for program in (*self._draws, self._compute, self._tally)) + self.largest

    def __call__(self, seed: int, tallies: Tallies, chunk_numbers: Numbers, shared: SharedDraws) -> Outcome:
        numbers = chunk_numbers.columns(0, self.chunk.members)
        drawn = shared.draw(self.job, self._draws, seed, np.resize(numbers, self._drawn_at_once))
        outputs, done = results = self._compute(drawn, numbers)
        found = self._tally(results, numbers), done, self.job.keep(outputs)
        # Waiting raises an error if memory ran out. Fetching at once would abort the process.
        new, done, kept = jax.device_get(jax.block_until_ready(found))
        with np.errstate(all="ignore"):
            tallies = merge([tallies, new])
        return Outcome(tallies, (numbers != NO_REPLICATE) & ~done, kept)


def count_uses(jobs: Iterable[Job]) -> Counter[Hashable]:
    """How often each step's program is run on a replicate. A draw that several jobs share runs once."""
    steps = {id(step[1]): step for job in jobs for step in _steps(job)}
    return Counter(map(signature, steps.values()))


def _steps(job: Job) -> list[Step]:
    return [*((_draw, draw) for draw in job.draws), (_compute, replace(job, draws=())), (_tally, job.for_tallying())]


def _keys(seed_and_numbers: tuple[Array, Array]) -> Any:
    return chunk_keys(*seed_and_numbers)


def _draw(draw: Any, drawn: Any) -> Any:
    return draw(drawn)


def _compute(job: Job, drawn_at_once: int, drawn: Any, numbers: Array) -> Any:
    # A replicate may have several training sets.
    drawn = jax.tree.map(lambda array: array[: len(array) // drawn_at_once * numbers.size], drawn)
    return jax.tree.map(lambda array: array.reshape(*numbers.shape, *array.shape[1:]), job(drawn, numbers.reshape(-1)))


def _tally(job: Job, results: Any, numbers: Array) -> Tallies:
    outputs, done = results
    return jax.vmap(job.tally)(outputs, (numbers != NO_REPLICATE) & done, numbers)


def _flattened(shapes: Any) -> Hashable:
    leaves, structure = jax.tree.flatten(shapes)
    return structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)


@functools.lru_cache(maxsize=1024)
def _trace(step_signature: Any, inputs: Any, device: Any) -> _Trace:
    """`device` must be the default one, which JAX compiles for."""
    (skeleton, own_shapes), (structure, input_shapes) = step_signature, inputs

    def step(arrays: list[Array], *inputs: Any) -> Any:
        function, *first = join(arrays, skeleton)
        return function(*first, *inputs)

    arrays, leaves = ([jax.ShapeDtypeStruct(*shape) for shape in shapes] for shapes in (own_shapes, input_shapes))
    traced = jax.jit(without_deadlock(step, device.platform)).trace(arrays, *jax.tree.unflatten(structure, leaves))
    computed = list(computed_arrays(traced.jaxpr.jaxpr))
    largest = max((array.bytes for array in computed), default=0)
    return _Trace(traced, traced.out_info, sum(array.work for array in computed), len(computed), largest)


@functools.lru_cache(maxsize=1024)
def _compile(key: tuple[Any, ...], effort: Effort) -> Future:
    return compile_later(_trace(*key).traced, effort, "cpu")


code_space.caches += [_trace.cache_clear, _compile.cache_clear]
