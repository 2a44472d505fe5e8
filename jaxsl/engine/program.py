"""A job as one optimised program, for a long run: a loop over chunks that folds them into their groups' tallies."""

import functools
import math
from collections.abc import Hashable
from concurrent.futures import Future
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsl.engine.chunks import Chunk
from jaxsl.engine.compiling import Executable, compile_later
from jaxsl.engine.job import NO_REPLICATE, Job, Outcome, chunk_keys
from jaxsl.engine.numbers import Evenly, Numbers
from jaxsl.engine.tallies import Tallies, merge
from jaxsl.runtime import code_space
from jaxsl.runtime.effort import Effort
from jaxsl.runtime.pytrees import join, signature, split
from jaxsl.runtime.workarounds import without_deadlock

_MOST_CHUNKS = 64
_MOST_REPLICATES = 2**22  # per call and device. If one is declined, the host fetches a byte for each
_KEPT_BYTES = 2**25


class Fused:
    """The groups are divided among the devices, which all work at once, and their tallies stay there."""

    def __init__(self, job: Job, chunk: Chunk, devices: tuple[Any, ...], form: type[Numbers]) -> None:
        future, self.empty, self.most_chunks = _build(signature(job), chunk, devices, form)
        self.chunk, self._loop = chunk, Executable(future, split(job)[0])
        self._shardings = _input_shardings(devices)[1:] if len(devices) > 1 else None

    def memory_needed(self) -> int:
        return self._loop.memory_needed()

    def __call__(self, seed: int, tallies: Tallies, numbers: Numbers, _shared: Any) -> Outcome:
        inputs = np.int64(seed), tallies, numbers, np.int32(math.ceil(numbers.longest / self.chunk.members))
        if self._shardings:  # under `jax.distributed`, a program on several devices refuses NumPy arrays
            inputs = jax.device_put(inputs, self._shardings)
        tallies, n_declined, declined, kept = self._loop(*inputs)
        # Waiting raises an error if memory ran out. Fetching at once would abort the process.
        any_declined = np.asarray(jax.block_until_ready(n_declined)).any()
        rows = jax.device_get((declined if any_declined else None, kept))
        return Outcome(tallies, *jax.tree.map(lambda array: array.reshape(len(array), -1, *array.shape[3:]), rows))


def trace(
    signature: Hashable, chunk: Chunk, devices: tuple[Any, ...], platform: str, form: type[Numbers] = Evenly
) -> tuple[Any, Tallies, int]:
    """The traced loop, ready to be lowered for `platform`; its empty tallies; and the most chunks per call."""
    skeleton, shapes = signature  # pyright: ignore[reportGeneralTypeIssues]

    def one_chunk(arrays: list[Array], seed: Array, numbers: Array) -> tuple[Tallies, Array, Any]:
        job: Job = join(arrays, skeleton)
        results = job(job.draw(chunk_keys(seed, numbers)), numbers.reshape(-1))
        outputs, done = jax.tree.map(lambda array: array.reshape(*chunk, *array.shape[1:]), results)
        wanted = numbers != NO_REPLICATE
        return jax.vmap(job.tally)(outputs, wanted & done, numbers), wanted & ~done, job.keep(outputs)

    compute = jax.jit(without_deadlock(one_chunk, platform))  # traced once, for both the shapes and the loop

    def loop(arrays: list[Array], seed: Array, tallies: Tallies, numbers: Numbers, n_chunks: Array) -> tuple[Any, ...]:
        def step(i: Array, state: tuple[Any, ...]) -> tuple[Any, ...]:
            new, *rows = compute(arrays, seed, numbers.columns(i * chunk.members, chunk.members))
            return merge([state[0], new]), *jax.tree.map(lambda all, one: all.at[:, i].set(one), [*state[1:]], rows)

        buffers = jax.tree.map(lambda s: jnp.zeros((chunk.groups, most_chunks, *s.shape[1:]), s.dtype), rows)
        tallies, declined, kept = jax.lax.fori_loop(0, n_chunks, step, (tallies, *buffers))
        return tallies, declined.sum(axis=(1, 2), dtype=jnp.int32), declined, kept

    arrays, seed = [jax.ShapeDtypeStruct(*shape) for shape in shapes], jax.ShapeDtypeStruct((), np.int64)
    tallies, *rows = compute.eval_shape(arrays, seed, jax.ShapeDtypeStruct(tuple(chunk), np.uint32))
    row_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(rows))
    most_chunks = max(1, min(_MOST_CHUNKS, _MOST_REPLICATES // chunk.size, _KEPT_BYTES // row_bytes))
    n_groups = chunk.groups * len(devices)
    tallies = jax.tree.map(lambda s: jax.ShapeDtypeStruct((n_groups, *s.shape[1:]), s.dtype), tallies)

    function, shardings = loop, _input_shardings(devices)
    divided = shardings[2]
    if len(devices) > 1:
        specs = tuple(sharding.spec for sharding in shardings)
        function = jax.shard_map(loop, mesh=divided.mesh, in_specs=specs, out_specs=divided.spec, check_vma=False)
    jitted = jax.jit(function, in_shardings=shardings, out_shardings=divided)
    numbers = form.shapes(n_groups, most_chunks * chunk.members)
    traced = jitted.trace(arrays, seed, tallies, numbers, jax.ShapeDtypeStruct((), np.int32))
    return traced, jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), tallies), most_chunks


def _input_shardings(devices: tuple[Any, ...]) -> tuple[Any, ...]:
    """Every device has the whole job and seed, its own groups' tallies and numbers, and the number of chunks."""
    mesh = jax.sharding.Mesh(devices, ("groups",), axis_types=(jax.sharding.AxisType.Auto,))
    whole, divided = jax.NamedSharding(mesh, jax.P()), jax.NamedSharding(mesh, jax.P("groups"))
    return whole, whole, divided, divided, whole


@functools.lru_cache(maxsize=256)
def _build(
    signature: Hashable, chunk: Chunk, devices: tuple[Any, ...], form: type[Numbers]
) -> tuple[Future, Tallies, int]:
    traced, empty, most_chunks = trace(signature, chunk, devices, devices[0].platform, form)
    return compile_later(traced, Effort.FULL, devices[0].platform), empty, most_chunks


code_space.caches.append(_build.cache_clear)
