"""How many replicates to compute at once. The choice affects speed and memory, and results only by rounding."""

import functools
import math
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import jax
import jax.extend.core
import jax.numpy as jnp

from jaxsl.engine.compiling import abstract
from jaxsl.engine.job import chunk_keys
from jaxsl.engine.tallies import GROUPS
from jaxsl.runtime import devices
from jaxsl.runtime.cores import cpu_cores
from jaxsl.runtime.effort import USUAL_TURNS, computed_arrays
from jaxsl.runtime.memory import against
from jaxsl.runtime.pytrees import join
from jaxsl.runtime.workarounds import ON_MATRICES

_PROBE = 1009  # a prime, so that the arrays that grow with the chunk can be told from those that do not
_LIVE_ARRAYS = 6  # about this many arrays as large as the largest are alive at once
_CPU_BUDGET = 2**29
_CPU_CACHE = 2**21
_CPU_DRAWN = 2**22  # bytes. Larger training sets leave the cache between their drawing and their fit
_MANY_PASSES = 100
# They stop short of 32, because rows whose length is a power of two fall on the same lines of the cache.
_CPU_MEMBERS = 1, 2, 3, 5, 6, 10, 15, 30
_WARP = 32  # threads that a GPU runs in step
_GPU_CHUNK = 2**18
_GPU_SYSTEMS = 2**18  # CUDA's batched solvers are reported to fail at about twice as many right-hand sides
_GPU_WORK = 2**38  # of a chunk, so that the engine gets back to report progress or to stop
_GPU_BUSY_BYTES = 2**27  # with smaller arrays, launching a kernel would take much of its time


class Cost(NamedTuple):
    """Of one replicate."""

    largest: int
    """Bytes in its largest array."""
    work: int
    """As `runtime/effort.py` counts it."""
    systems: int = 0
    """The most matrices, or right-hand sides, that it adds to one call of a batched solver."""
    outputs: Any = None
    """The shapes of its outputs, with a first axis of length 1."""
    drawn: int = 1
    """Bytes that are drawn for it."""


class Chunk(NamedTuple):
    """A chunk holds `members` replicates from each of `groups` groups, so it touches only those groups' tallies.

    Each device has a chunk of its own groups.
    """

    groups: int
    members: int

    @property
    def size(self) -> int:
        return self.groups * self.members


@functools.lru_cache(maxsize=512)
def measure(signature: Hashable) -> Cost:
    """Trace a job, without compiling it, and read off its cost."""
    skeleton, shapes = signature  # pyright: ignore[reportGeneralTypeIssues]

    def chunk(arrays: list[Any]) -> Any:
        numbers = jnp.arange(_PROBE, dtype=jnp.uint32)
        job = join(arrays, skeleton)
        return (drawn := job.draw(chunk_keys(0, numbers))), job(drawn, numbers)[0]

    traced, (drawn, outputs) = jax.make_jaxpr(chunk, return_shape=True)(abstract(shapes))
    # Descent mostly stops long before its limit, and too high a guess would make its chunks inefficiently small.
    arrays = list(computed_arrays(traced.jaxpr, USUAL_TURNS))
    return Cost(
        largest=max(array.bytes for array in arrays if array.entries % _PROBE == 0) // _PROBE,
        work=sum(array.work for array in arrays) // _PROBE,
        systems=max(_systems(traced.jaxpr), default=0) // _PROBE,
        outputs=jax.tree.map(lambda s: jax.ShapeDtypeStruct((1, *s.shape[1:]), s.dtype), outputs),
        drawn=bytes_in(drawn) // _PROBE,
    )


def bytes_in(arrays: Any) -> int:
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(arrays))


def _systems(jaxpr: Any) -> Iterator[int]:
    """For each call of a solver, the number of matrices, or of right-hand sides if it has any."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "triangular_solve":
            *batch, rows, columns = equation.invars[1].aval.shape
            yield math.prod(batch) * (columns if equation.params["left_side"] else rows)
        elif equation.primitive.name in ON_MATRICES:
            yield math.prod(equation.invars[0].aval.shape[:-2])
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from _systems(inner)


def for_short_run(replicates: int, limit: int | None, drawn: int = 1) -> Chunk:
    """A chunk that is chosen before the job is traced. The trace may then show that it is too large."""
    return plan(Cost(largest=1, work=1), replicates, min(limit or _cached_sets(drawn), 256))


def _cached_sets(drawn: int) -> int:
    return max(_CPU_DRAWN // max(drawn, 1), 1)


def with_room(chunk: Chunk, largest: int) -> int:
    """How many replicates every core can hold at once, if this chunk's largest array has this many bytes."""
    budget = min(_CPU_BUDGET, devices.device_memory() // 2 // cpu_cores())
    return budget * chunk.size // max(_LIVE_ARRAYS * largest, 1)


def plan(cost: Cost, replicates: int, limit: int | None) -> Chunk:
    """The chunk with which to compute `replicates`, of at most `limit` replicates if that is given."""
    memory, n_devices = devices.device_memory(), len(devices.local_devices())
    check_replicate(2 * cost.largest, memory)
    groups = math.ceil(min(GROUPS, replicates) / n_devices)
    if devices.on_cpu():
        size = _cpu_size(cost, memory, limit)
        # Several members per group spread the cost of merging. Costly replicates have no need of that, and
        # with one each the engine gets back sooner to report progress or to stop.
        members = max(m for m in _CPU_MEMBERS if m <= max(1, min(2**25 // cost.work, size)))
    else:
        size = _gpu_size(cost, memory, limit)
        members = max(size // groups, 1)
        members -= members % _WARP if members > _WARP else 0  # whole warps leave no thread idle
    needed = math.ceil(replicates / GROUPS)
    if needed < 8 * members:  # with so few chunks, a last one that is mostly padding would be a large part of the work
        members = _even_share(needed, members)
    slices = min(cpu_cores(), 8) if devices.on_one_cpu() else 1
    rounds = math.ceil(groups / max(1, size // members) / slices)  # in each, every core takes one slice of the groups
    return Chunk(math.ceil(groups / (rounds * slices)), members)


def _cpu_size(cost: Cost, memory: int, limit: int | None) -> int:
    """The most replicates in a chunk on a CPU."""
    footprint = _LIVE_ARRAYS * cost.largest
    # Every core holds a chunk. The memory that is left varies a little between calls, and a new chunk size would
    # compile again, so the share is rounded down to a power of two.
    share = 2 ** int(math.log2(max(memory // 2 // cpu_cores(), 1)))
    # Small enough to stay in cache, large enough for matrix products to be efficient.
    # A replicate that loops over its arrays many times, as SGD does, gains most from the cache.
    cached = 0 if cost.work > _MANY_PASSES * cost.largest else _CPU_CACHE // cost.largest
    size = limit or min(max(cached, 256), 1024, _CPU_BUDGET // footprint, _cached_sets(cost.drawn))
    return min(size, share // footprint)


def _gpu_size(cost: Cost, memory: int, limit: int | None) -> int:
    """The most replicates in a chunk on a GPU: enough to keep it busy, within a quarter of its memory."""
    size = limit or min(_GPU_CHUNK, max(_GPU_WORK // cost.work, _GPU_BUSY_BYTES // cost.largest))
    size = min(size, _GPU_SYSTEMS // cost.systems) if cost.systems else size
    return min(size, memory // 4 // (_LIVE_ARRAYS * cost.largest))


def check_replicate(needed: int, memory: int) -> None:
    """Raise if even a chunk of one replicate, which needs this many bytes, would not fit."""
    if needed > memory:
        raise ValueError(f"One replicate needs {against(needed, memory)}. Use fewer rows, columns or test points.")


def _even_share(total: int, most: int) -> int:
    """The part, at most `most`, that covers `total` in the fewest steps with the least padding."""
    return math.ceil(total / math.ceil(total / most))
