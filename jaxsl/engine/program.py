"""A job as one optimised program, for a long run: a loop over chunks that folds them into their groups' tallies."""

import functools
from collections.abc import Hashable
from concurrent.futures import Future
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsl.compat.lapack import without_deadlock
from jaxsl.core import code_space
from jaxsl.core.effort import Effort
from jaxsl.core.trees import join, signature, split
from jaxsl.engine.chunks import Chunk
from jaxsl.engine.compiling import Executable, compile_later
from jaxsl.engine.job import NO_REPLICATE, Job, chunk_keys
from jaxsl.engine.tallies import Tallies, merge

_MOST_CHUNKS = 64
_KEPT_BYTES = 2**25


class Fused:
    """`numbers`, and the `declined` and `kept` that a call returns, have the axes `(groups, chunks, members)`.

    The groups are those of all devices, and there are `most_chunks` chunks, of which `n_chunks` are computed.
    """

    def __init__(self, job: Job, chunk: Chunk, devices: tuple[Any, ...]) -> None:
        future, self.empty, self.most_chunks = _build(signature(job), chunk, devices)
        self.chunk, self._loop = chunk, Executable(future, split(job)[0])

    def memory_needed(self) -> int:
        return self._loop.memory_needed()

    def __call__(self, seed: int, tallies: Tallies, numbers: np.ndarray, n_chunks: int, _drawn: Any) -> tuple[Any, ...]:
        tallies, *rows = self._loop(np.int64(seed), tallies, numbers, np.int32(n_chunks))
        # Waiting raises an error if memory ran out. Fetching at once would abort the process.
        return tallies, *jax.device_get(jax.block_until_ready(rows))


def trace(signature: Hashable, chunk: Chunk, devices: tuple[Any, ...], platform: str) -> tuple[Any, Tallies, int]:
    """The traced loop, ready to be lowered for `platform`; its empty tallies; and the most chunks per call."""
    skeleton, shapes = signature  # pyright: ignore[reportGeneralTypeIssues]

    def one_chunk(arrays: list[Array], seed: Array, numbers: Array) -> tuple[Tallies, Array, Any]:
        job: Job = join(arrays, skeleton)
        results = job(job.draw(chunk_keys(seed, numbers)), numbers.reshape(-1))
        outputs, done = jax.tree.map(lambda array: array.reshape(*chunk, *array.shape[1:]), results)
        wanted = numbers != NO_REPLICATE
        return jax.vmap(job.tally)(outputs, wanted & done, numbers), wanted & ~done, job.keep(outputs)

    compute = jax.jit(without_deadlock(one_chunk, platform))  # traced once, for both the shapes and the loop

    def loop(arrays: list[Array], seed: Array, tallies: Tallies, numbers: Array, n_chunks: Array) -> tuple[Any, ...]:
        def step(i: Array, state: tuple[Any, ...]) -> tuple[Any, ...]:
            new, *rows = compute(arrays, seed, numbers[:, i])
            return merge([state[0], new]), *jax.tree.map(lambda all, one: all.at[:, i].set(one), [*state[1:]], rows)

        buffers = jax.tree.map(lambda s: jnp.zeros((chunk.groups, most_chunks, *s.shape[1:]), s.dtype), rows)
        return jax.lax.fori_loop(0, n_chunks, step, (tallies, *buffers))

    arrays, seed = [jax.ShapeDtypeStruct(*shape) for shape in shapes], jax.ShapeDtypeStruct((), np.int64)
    tallies, *rows = compute.eval_shape(arrays, seed, jax.ShapeDtypeStruct(tuple(chunk), np.uint32))
    row_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(rows))
    most_chunks = max(1, min(_MOST_CHUNKS, _KEPT_BYTES // row_bytes))
    lanes = chunk.groups * len(devices)
    empty = jax.tree.map(lambda s: np.zeros((lanes, *s.shape[1:]), s.dtype), tallies)

    shared, divided = shardings(devices)
    function = loop
    if len(devices) > 1:
        specs = shared.spec, shared.spec, divided.spec, divided.spec, shared.spec
        function = jax.shard_map(loop, mesh=shared.mesh, in_specs=specs, out_specs=divided.spec, check_vma=False)
    jitted = jax.jit(function, in_shardings=(shared, shared, divided, divided, shared), out_shardings=divided)
    numbers = jax.ShapeDtypeStruct((lanes, most_chunks, chunk.members), np.uint32)
    return jitted.trace(arrays, seed, empty, numbers, jax.ShapeDtypeStruct((), np.int32)), empty, most_chunks


def shardings(devices: tuple[Any, ...]) -> tuple[Any, Any]:
    """For an array that every device has whole, and for one whose first axis is divided among them."""
    mesh = jax.sharding.Mesh(devices, ("lanes",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.NamedSharding(mesh, jax.P()), jax.NamedSharding(mesh, jax.P("lanes"))


@functools.lru_cache(maxsize=256)
def _build(signature: Hashable, chunk: Chunk, devices: tuple[Any, ...]) -> tuple[Future, Tallies, int]:
    traced, empty, most_chunks = trace(signature, chunk, devices, devices[0].platform)
    return compile_later(traced, Effort.FULL, devices[0].platform), empty, most_chunks


code_space.caches.append(_build.cache_clear)
