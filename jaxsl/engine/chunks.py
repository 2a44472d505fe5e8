"""How many replicates to compute at once. The choice affects speed and memory, and results only by rounding."""

import functools
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsl.core.cores import cpu_cores
from jaxsl.core.effort import USUAL_TURNS, computed_arrays
from jaxsl.core.memory import against, host_memory
from jaxsl.core.trees import join
from jaxsl.engine.job import chunk_keys
from jaxsl.engine.tallies import GROUPS

_PROBE = 1009  # a prime, so that the arrays that grow with the chunk can be told from those that do not
_LIVE_ARRAYS = 6  # about this many arrays as large as the largest are alive at once
_CPU_BUDGET = 2**29
_CPU_CACHE = 2**21
# Divisors of one number, so that a short segment holds whole chunks of every chain. It is not 32, because rows whose
# length is a power of two fall on the same lines of the cache.
_CPU_MEMBERS = 1, 2, 3, 5, 6, 10, 15, 30
_GPU_CHUNK = 2**18  # batched solvers on CUDA are reported to fail not far above this


class Cost(NamedTuple):
    """Of one replicate."""

    largest: int
    """Bytes in its largest array."""
    work: int
    """As `core/effort.py` counts it."""
    outputs: Any
    """The shapes of its outputs, with a first axis of length 1."""


class Chunk(NamedTuple):
    """A chunk holds `members` replicates from each of `groups` groups, so it touches only those groups' tallies."""

    groups: int
    members: int

    @property
    def size(self) -> int:
        return self.groups * self.members


def memory_of(device: Any) -> int:
    """Bytes that JAX can use on a device. A CPU reports none."""
    return (device.memory_stats() or {}).get("bytes_limit") or host_memory()


@functools.lru_cache(maxsize=512)
def measure(signature: Hashable) -> Cost:
    """Trace a job, without compiling it, and read off its cost."""
    skeleton, shapes = signature  # pyright: ignore[reportGeneralTypeIssues]

    def chunk(arrays: list[Any]) -> Any:
        numbers = jnp.arange(_PROBE, dtype=jnp.uint32)
        job = join(arrays, skeleton)
        return job(job.draw(chunk_keys(0, numbers)), numbers)

    traced, (outputs, _) = jax.make_jaxpr(chunk, return_shape=True)([jax.ShapeDtypeStruct(*s) for s in shapes])
    # Descent mostly stops long before its limit, and too high a guess would make its chunks inefficiently small.
    arrays = [array for array in computed_arrays(traced.jaxpr, USUAL_TURNS) if array.entries % _PROBE == 0]
    return Cost(
        max(array.bytes for array in arrays) // _PROBE,
        sum(array.work for array in arrays) // _PROBE,
        jax.tree.map(lambda s: jax.ShapeDtypeStruct((1, *s.shape[1:]), s.dtype), outputs),
    )


def for_short_run(replicates: int, device: Any, limit: int | None) -> Chunk:
    """A chunk that is chosen before the job is traced. The trace may then show that it is too large."""
    return plan(Cost(largest=1, work=1, outputs=None), replicates, device, min(limit or 256, 256))


def with_room(chunk: Chunk, largest: int, device: Any) -> int:
    """How many replicates every core can hold at once, if this chunk's largest array has this many bytes."""
    return min(_CPU_BUDGET, memory_of(device) // 2 // cpu_cores()) * chunk.size // max(_LIVE_ARRAYS * largest, 1)


def plan(cost: Cost, replicates: int, device: Any, limit: int | None) -> Chunk:
    """The chunk for a device that has `replicates` to compute, of at most `limit` replicates if that is given."""
    footprint, memory = _LIVE_ARRAYS * cost.largest, memory_of(device)
    check_replicate(2 * cost.largest, memory)
    if device.platform == "cpu":
        # Every core holds a chunk. The memory that is left varies a little between calls, and a new chunk size would
        # compile again, so the share is rounded down to a power of two.
        share = 2 ** int(math.log2(max(memory // 2 // cpu_cores(), 1)))
        # Small enough to stay in cache, large enough for matrix products to be efficient.
        size = limit or min(max(_CPU_CACHE // cost.largest, 256), 1024, _CPU_BUDGET // footprint)
        size = min(size, share // footprint)
        # Several members per group spread the cost of merging. Costly replicates have no need of that, and
        # with one each the engine gets back sooner to report progress or to stop.
        members = max(m for m in _CPU_MEMBERS if m <= max(1, min(2**25 // cost.work, size)))
        slices = min(cpu_cores(), 8)
    else:
        size = limit or min(_GPU_CHUNK, memory // 4 // footprint)
        members, slices = 2 ** int(math.log2(max(size // GROUPS, 1))), 1
    needed = math.ceil(replicates / GROUPS)
    if needed < 8 * members:
        members = _even_share(needed, members)
    groups = min(GROUPS, replicates)
    rounds = math.ceil(groups / max(1, size // members) / slices)  # in each, every core takes one slice of the groups
    return Chunk(math.ceil(groups / (rounds * slices)), members)


def check_replicate(needed: int, memory: int) -> None:
    if needed > memory:
        raise ValueError(f"One replicate needs {against(needed, memory)}. Use fewer rows, columns or test points.")


def _even_share(total: int, most: int) -> int:
    """The part, at most `most`, that covers `total` in the fewest steps with the least padding."""
    return math.ceil(total / math.ceil(total / most))
