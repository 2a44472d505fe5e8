"""The compiled loop: compute some chunks of a job and fold them into the tallies of their groups."""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsl.compat.compiler import compiler_options
from jaxsl.compat.lapack import without_deadlock
from jaxsl.core import code_space
from jaxsl.core.trees import join
from jaxsl.engine.chunks import Chunk
from jaxsl.engine.job import NO_REPLICATE, Job, replicate_key
from jaxsl.engine.tallies import Tallies, merge

_MOST_CHUNKS = 64
_KEPT_BYTES = 2**25


class Program(NamedTuple):
    """`run(arrays, seed, tallies, numbers, n_chunks) -> (tallies, declined, kept)`.

    `numbers`, `declined` and `kept` have the axes `(groups of all devices, chunks, members)`.
    """

    run: Any
    empty: Tallies
    most_chunks: int


def trace(signature: Hashable, chunk: Chunk, devices: tuple[Any, ...], platform: str) -> tuple[Any, Tallies, int]:
    """The traced loop, ready to be lowered for `platform`; its empty tallies; and the most chunks per call."""
    skeleton, shapes = signature  # pyright: ignore[reportGeneralTypeIssues]

    def one_chunk(arrays: list[Array], seed: Array, numbers: Array) -> tuple[Tallies, Array, Any]:
        job: Job = join(arrays, skeleton)
        flat = numbers.reshape(-1)
        results = job(jax.vmap(replicate_key, (None, 0))(seed, flat), flat)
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
def build(signature: Hashable, chunk: Chunk, devices: tuple[Any, ...]) -> Program:
    code_space.make_room()
    traced, empty, most_chunks = trace(signature, chunk, devices, devices[0].platform)
    options = compiler_options(traced.jaxpr.jaxpr if devices[0].platform == "cpu" else None)
    return Program(traced.lower().compile(options), empty, most_chunks)


code_space.caches.append(build.cache_clear)
