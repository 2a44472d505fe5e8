"""The one way to run a job: a `Program` takes replicate numbers, a chunk at a time, and keeps the running tallies.

Every chunk goes the same way: from numbers to keys, through the job's draws to its outputs, and from those to
tallies. The program's `Mode` says only where the compiled code is cut, and changes the results only by rounding.
"""

import enum
import functools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxsl.engine import chunks, compiling
from jaxsl.engine.chunks import Chunk
from jaxsl.engine.compiling import Call, Compiled, Executable, Part, abstract
from jaxsl.engine.job import NO_REPLICATE, Job, Keys, chunk_keys, drawn_by
from jaxsl.engine.numbers import Evenly, Listed, Numbers
from jaxsl.engine.record import Share
from jaxsl.engine.tallies import GROUPS, Tallies, merge, take
from jaxsl.runtime import code_space, devices
from jaxsl.runtime.compiled import call_compiled
from jaxsl.runtime.cores import cpu_cores, side_by_side
from jaxsl.runtime.effort import LEAST_WORK_IN_FULL, Effort, break_even
from jaxsl.runtime.memory import host_memory
from jaxsl.runtime.precision import full_precision
from jaxsl.runtime.pytrees import join, replace, runs_on_host, signature, split
from jaxsl.runtime.rewriting import rewritten_for

_LONGEST_IN_PARTS = 2**15  # replicates. Parts that are called from Python run up to half slower than a fused loop
_LEAST_CHUNK_IN_PARTS = 8  # where fewer fit in memory, the fused loop is planned more exactly
_MOST_WORK_IN_PARTS = 1e10  # beyond what optimising them costs
_MOST_SHARED_BYTES = 2**27  # of the draws that are kept for other jobs

# One call of a fused loop, on one device, takes at most:
_MOST_CHUNKS = 64
_MOST_REPLICATES = 2**22  # if one is declined, the host fetches a byte for each
_MOST_KEPT_BYTES = 2**25


class Mode(enum.Enum):
    """Where a job's compiled code is cut."""

    FUSED = enum.auto()
    """Nowhere: one optimised loop runs over many chunks, on all devices at once, and the tallies stay there. For a
    long run, where the wait is for the arithmetic."""
    IN_PARTS = enum.auto()
    """Between the keys, each draw, the outputs and the tallies. For a short run on one CPU, where the wait is for the
    compiler: small parts compile side by side, and most are the same for every job of a study, so they compile once."""
    ON_HOST = enum.auto()
    """Around work that JAX cannot trace, such as fitting a scikit-learn estimator."""


class Demand(NamedTuple):
    """What a program is planned for. Its mode and its chunk follow from this."""

    replicates: float
    """How many it is expected to get in the whole run."""
    at_once: int
    """The most that it is expected to get in one `advance`."""
    limit: int | None
    """The most in one chunk."""
    uses: Counter[Hashable]
    """From `count_uses`. Code that serves several jobs of the study repays more optimising."""
    form: type[Numbers] = Evenly
    """In which the replicates' numbers will come."""


class _Outcome(NamedTuple):
    """Of one call. The last two are NumPy, with the axes `(groups, places)` of the call's numbers."""

    tallies: Tallies
    """The running tallies, with this call's replicates added."""
    declined: np.ndarray | None
    """It may be `None` if no replicate was."""
    kept: PyTree


class SharedDraws:
    """What has been drawn in one segment, for the other `jobs` that draw the same. It stops growing when full."""

    def __init__(self, jobs: Iterable[Job] = ()) -> None:
        takers = Counter(id(draw) for job in jobs for draw in (None, *job.draws))  # `None` stands for the keys
        self._shared = {draw for draw, count in takers.items() if count > 1}
        self._room = min(_MOST_SHARED_BYTES, host_memory() // 8) if self._shared else 0
        self._drawn: dict[Hashable, PyTree] = {}

    def draw(self, job: Job, executables: Sequence[Executable], seed: int, numbers: np.ndarray) -> PyTree:
        """`executables` give the keys, and then each of the job's draws."""
        drawn, key = (np.int64(seed), numbers), numbers.tobytes()
        for draw, executable in zip((None, *job.draws), executables, strict=True):
            key = key, id(draw)  # a draw's result depends on the numbers and on all the draws before it
            if key in self._drawn:
                drawn = self._drawn[key]
                continue
            drawn = executable(drawn)
            if id(draw) in self._shared and self._room > 0:
                self._drawn[key] = drawn
                self._room -= chunks.bytes_in(drawn)
        return drawn


class Program:
    """A job, compiled for one shape of chunk, with the tallies of the replicates that it has done.

    Making one chooses its mode and chunk and starts the compiler, but does not wait for it.

    Args:
        first: For a fallback, the program of its chain's first job, whose compiled draws it may borrow.

    Attributes:
        kept: Pairs of some replicates' numbers, and what the job keeps of their outputs.
    """

    def __init__(self, job: Job, demand: Demand, first: "Program | None" = None) -> None:
        self.job, self.demand = job, demand
        self.kept: list[tuple[np.ndarray, PyTree]] = []
        self._executables: list[Executable] = []
        self._devices, self._chunks_per_call, self._passed_bytes = devices.local_devices(), 1, 0

        if runs_on_host(job):
            self.mode, self.chunk, self._devices = Mode.ON_HOST, Chunk(GROUPS, 1), self._devices[:1]
            empty = None  # only a call reveals the tallies' shapes
        elif (empty := self._compile_in_parts(demand.limit, first)) is not None:
            self.mode = Mode.IN_PARTS
        else:
            self.mode, empty = Mode.FUSED, self._compile_fused()

        # A call takes one slice of the groups. Each slice has tallies of its own, so slices can run side by side, and
        # the order of additions, and with it every bit of the result, does not depend on timing.
        self._groups_per_slice = self.chunk.groups * len(self._devices)
        self._slices: list[Any] = [empty] * math.ceil(GROUPS / self._groups_per_slice)

    @property
    def quantum(self) -> int:
        """The fewest consecutive replicates that leave no chunk partly empty."""
        return GROUPS * self.chunk.members

    def advance(self, replicates: Share | np.ndarray, seed: int, shared: SharedDraws) -> np.ndarray:
        """Tally these replicates, and return those that the job declined. After an error, none has been tallied."""
        width = self._groups_per_slice
        n_groups = len(self._slices) * width
        numbers = Evenly.of(replicates, n_groups) if isinstance(replicates, Share) else Listed.of(replicates, n_groups)
        places = self._chunks_per_call * self.chunk.members

        def advance_slice(i: int) -> tuple[Tallies, list[np.ndarray], list[tuple[np.ndarray, PyTree]]]:
            tallies, own = self._slices[i], take(numbers, np.s_[i * width : (i + 1) * width])
            all_declined, all_kept = [], []
            for start in range(0, own.longest, places):
                window = own.window(start, places)
                tallies, declined, kept = self._call(seed, tallies, window, shared)
                if declined is not None:
                    all_declined.append(window.at(*np.divmod(np.flatnonzero(declined), places)))
                if kept is not None:
                    table = window.columns(0, places)
                    done = (table != NO_REPLICATE) & (True if declined is None else ~declined)
                    all_kept.append((table[done], take(kept, done)))
            return tallies, all_declined, all_kept

        tallies, declined, kept = zip(*self._map(advance_slice, range(len(self._slices))), strict=True)
        self._slices = list(tallies)
        self.kept += [pair for pairs in kept for pair in pairs]
        return np.sort(np.concatenate([np.empty(0, np.uint32), *(some for lists in declined for some in lists)]))

    def tallies(self) -> Tallies:
        """NumPy tallies with a first axis over the groups."""
        if self._slices[0] is None:  # on the host, before any call. A chunk of no replicates gives the empty tallies
            nothing = Listed(np.full(self.chunk, NO_REPLICATE, np.uint32))
            self._slices = [self._call(0, None, nothing, SharedDraws()).tallies]
        joined = jax.tree.map(lambda *slices: np.concatenate(slices)[:GROUPS], *jax.device_get(self._slices))
        return self.job.finish(joined)

    def _compile_fused(self) -> Tallies:
        """Choose the chunk and start compiling. Returns the empty tallies of a slice."""
        key = signature(self.job)
        cost, demand = chunks.measure(key), self.demand
        self.chunk = chunks.plan(cost, demand.at_once, demand.limit)
        is_long = not devices.on_cpu() or cost.work * demand.replicates > LEAST_WORK_IN_FULL
        effort = Effort.FULL if is_long else Effort.MODERATE
        future, empty, self._chunks_per_call = _compile_loop(key, self.chunk, self._devices, demand.form, effort)
        self._executables = [Executable(future, split(self.job)[0])]
        return empty

    def _compile_in_parts(self, limit: int | None, first: "Program | None") -> Tallies | None:
        """The same; or `None` if the job has so much to do that a fused loop would repay its compiling."""
        job, demand = self.job, self.demand
        if not devices.on_one_cpu() or demand.replicates > _LONGEST_IN_PARTS:
            return None
        chunk = chunks.for_short_run(demand.at_once, limit)
        if first is None:
            drawn = _trace_draws(job, chunk.size, self._devices[0])[-1].trace.outputs
            chunk = chunks.for_short_run(demand.at_once, limit, chunks.bytes_in(drawn) // chunk.size)
        elif first.mode is Mode.IN_PARTS:
            chunk = chunks.for_short_run(demand.at_once, min(chunk.size, first.chunk.size))

        # A fallback has a smaller chunk than the first job of its chain. It fills that one's chunk up and calls its
        # draws, which wastes a little time on the few replicates that get so far, and saves compiling them again.
        lender = first if first and first.mode is Mode.IN_PARTS and first.chunk.size >= chunk.size else None
        drawn_at_once = lender.chunk.size if lender else chunk.size
        parts = _trace_parts(job, chunk, drawn_at_once, self._devices[0])

        n_chunks = max(demand.replicates / chunk.size, 1)
        work = sum(part.trace.work for part in parts) * n_chunks * max(demand.uses[signature(job)], 1)
        if work > _MOST_WORK_IN_PARTS + 5 * break_even(max(part.trace.operations for part in parts)):
            return None
        largest = max(part.trace.largest for part in parts)
        if (most := chunks.with_room(chunk, largest)) < chunk.size:
            return self._compile_in_parts(most, first) if most >= _LEAST_CHUNK_IN_PARTS else None

        uses = [max(demand.uses[signature(call)], 1) for call in [(_keys,), *_calls(job)]]
        *draws, compute, tally = (
            functools.partial(part.compile, n_chunks * count) for part, count in zip(parts, uses, strict=True)
        )
        outputs = compute()  # it takes longest to compile, so it starts first
        drawing = lender._executables[:-2] if lender else [draw() for draw in draws]
        self._executables = [*drawing, outputs, tally()]
        self.chunk, self._drawn_at_once, self._passed_bytes = chunk, drawn_at_once, largest
        return _zeros(parts[-1].trace.outputs)

    @functools.cached_property
    def _map(self) -> Callable[..., Iterable[Any]]:
        """Maps a function over the slices: side by side if there is memory for that. It waits for the compiler."""
        if self.mode is Mode.ON_HOST:
            return map
        needed = max(executable.compiled.temporary_bytes for executable in self._executables) + self._passed_bytes
        if not devices.on_one_cpu():
            return map
        # The plan only estimated this. Past a container's limit the process is killed, with no error to catch.
        chunks.check_replicate(needed // self.chunk.size, memory := devices.device_memory())
        return side_by_side if needed * cpu_cores() <= memory else map

    def _call(self, seed: int, tallies: Tallies | None, window: Numbers, shared: SharedDraws) -> _Outcome:
        """Add the replicates of one call to a slice's tallies.

        `tallies` is `None` only on the host, before the first call.

        Each mode waits for its results before it fetches them. Waiting raises an error if memory ran out, where
        fetching at once would abort the process.
        """
        with full_precision():
            if self.mode is Mode.FUSED:
                assert tallies is not None
                return self._call_fused(seed, tallies, window)
            numbers = window.columns(0, self.chunk.members)
            with np.errstate(all="ignore"):  # a failed fit's NaN is reported through its status
                if self.mode is Mode.IN_PARTS:
                    found = self._call_in_parts(seed, numbers, shared)
                else:
                    found = self._call_on_host(seed, numbers)
                new, done, kept = jax.device_get(jax.block_until_ready(found))
                merged: Tallies = new if tallies is None else merge([tallies, new])
            return _Outcome(merged, (numbers != NO_REPLICATE) & ~done, kept)

    def _call_fused(self, seed: int, tallies: Tallies, window: Numbers) -> _Outcome:
        (loop,) = self._executables
        inputs = np.int64(seed), tallies, window, np.int32(math.ceil(window.longest / self.chunk.members))
        if len(self._devices) > 1:  # under `jax.distributed`, code on several devices refuses NumPy arrays
            inputs = jax.device_put(inputs, _input_shardings(self._devices)[1:])
        tallies, n_declined, declined, kept = loop(*inputs)
        # Mostly none is declined, and then the host fetches only the counts.
        any_declined = np.asarray(jax.block_until_ready(n_declined)).any()
        rows = jax.device_get((declined if any_declined else None, kept))
        # From the axes `(groups, chunks, members)` to `(groups, places)`.
        return _Outcome(tallies, *jax.tree.map(lambda array: array.reshape(len(array), -1, *array.shape[3:]), rows))

    def _call_in_parts(self, seed: int, numbers: np.ndarray, shared: SharedDraws) -> tuple[Tallies, Array, PyTree]:
        """One chunk's tallies, which of its replicates are done, and what the job keeps."""
        *draws, compute, tally = self._executables
        drawn = shared.draw(self.job, draws, seed, np.resize(numbers, self._drawn_at_once))
        outputs, done = results = compute(drawn, numbers)
        return tally(results, numbers), done, self.job.keep(outputs)

    def _call_on_host(self, seed: int, numbers: np.ndarray) -> tuple[Tallies, Array, PyTree]:
        """The same. Work on the host is too slow to spend on padding, so the real replicates are moved to the front."""
        is_real = numbers != NO_REPLICATE
        real = numbers[is_real] if is_real.any() else numbers[0]
        place = np.zeros(numbers.shape, int)
        place[is_real] = np.arange(is_real.sum())
        packed = np.resize(real, GROUPS)
        drawn = call_compiled(_draw_all, self.job.draws, np.int64(seed), packed)
        job = self.job.after_host_work(drawn, real)
        return call_compiled(_compute_and_tally, job, drawn, packed, place, numbers)


# The pure functions that the modes compile. `numbers` has the shape of a chunk, and `packed` is flat.


def _keys(seed_and_packed: tuple[Array, Array]) -> Keys:
    return chunk_keys(*seed_and_packed)


def _draw(draw: Callable[[PyTree], PyTree], drawn: PyTree) -> PyTree:
    return draw(drawn)


def _draw_all(draws: tuple[Callable[[PyTree], PyTree], ...], seed: Array, packed: Array) -> PyTree:
    return drawn_by(draws, chunk_keys(seed, packed))


def _compute(job: Job, drawn_at_once: int, drawn: PyTree, numbers: Array) -> tuple[PyTree, Array]:
    """The outputs of the first replicates that were drawn, and which are done, with the axes of the chunk."""
    if drawn_at_once > numbers.size:  # a replicate may have several training sets, so the cut is in proportion
        drawn = jax.tree.map(lambda array: array[: len(array) // drawn_at_once * numbers.size], drawn)
    return jax.tree.map(lambda array: array.reshape(*numbers.shape, *array.shape[1:]), job(drawn, numbers.reshape(-1)))


def _tally(job: Job, results: tuple[PyTree, Array], numbers: Array) -> Tallies:
    """Of each group of the chunk, without the padding and the replicates that were declined."""
    outputs, done = results
    return jax.vmap(job.tally)(outputs, (numbers != NO_REPLICATE) & done, numbers)


def _compute_and_tally(
    job: Job, drawn: PyTree, packed: Array, place: Array, numbers: Array
) -> tuple[Tallies, Array, PyTree]:
    """`place` says where each of the chunk's `numbers` stands in `packed`."""
    outputs, done = results = take(job(drawn, packed), place)
    return _tally(job, results, numbers), done, job.keep(outputs)


def _zeros(shapes: Tallies) -> Tallies:
    return jax.tree.map(lambda shape: np.zeros(shape.shape, shape.dtype), shapes)


# Tracing a job in parts.


def _calls(job: Job) -> list[Call]:
    """What follows the keys. Each call holds only what it reads of the job, so that more jobs have it in common."""
    return [*((_draw, draw) for draw in job.draws), (_compute, replace(job, draws=())), (_tally, job.for_tallying())]


def count_uses(jobs: Sequence[Job]) -> Counter[Hashable]:
    """By signature, how often each job and each of its calls is run on a replicate. A shared draw runs once."""
    calls = {id(call[1]): call for job in jobs for call in _calls(job)}
    return Counter(map(signature, [*jobs, *calls.values()]))


def _trace_draws(job: Job, drawn_at_once: int, device: Any) -> list[Part]:
    """The keys and each draw, each traced for what the one before gives."""
    parts = [Part((_keys,), (tuple(abstract([((), np.int64), ((drawn_at_once,), np.uint32)])),), device)]
    for draw in _calls(job)[:-2]:
        parts.append(Part(draw, (parts[-1].trace.outputs,), device))
    return parts


def _trace_parts(job: Job, chunk: Chunk, drawn_at_once: int, device: Any) -> list[Part]:
    """Those, and then the outputs and the tallies."""
    compute, tally = _calls(job)[-2:]
    parts, (numbers,) = _trace_draws(job, drawn_at_once, device), abstract([(tuple(chunk), np.uint32)])
    for call in (*compute, drawn_at_once), tally:
        parts.append(Part(call, (parts[-1].trace.outputs, numbers), device))
    return parts


# Tracing a job as a fused loop.


def trace(
    signature: Hashable, chunk: Chunk, devices: tuple[Any, ...], platform: str, form: type[Numbers] = Evenly
) -> tuple[jax.stages.Traced, Tallies, int]:
    """The fused loop of a job with this signature, ready to be lowered for `platform`.

    Returns:
        The traced loop, the empty tallies that it starts from, and the most chunks that one call takes.
    """
    skeleton, shapes = signature  # pyright: ignore[reportGeneralTypeIssues]

    def one_chunk(arrays: list[Array], seed: Array, numbers: Array) -> tuple[Tallies, Array, PyTree]:
        job: Job = join(arrays, skeleton)
        outputs, done = results = _compute(job, chunk.size, job.draw(chunk_keys(seed, numbers)), numbers)
        return _tally(job, results, numbers), (numbers != NO_REPLICATE) & ~done, job.keep(outputs)

    # Under `jit` it is traced once, for both the shapes and the loop.
    compute = jax.jit(rewritten_for(platform, one_chunk))
    arrays, seed = abstract(shapes), jax.ShapeDtypeStruct((), np.int64)
    tallies, *rows = compute.eval_shape(arrays, seed, jax.ShapeDtypeStruct(tuple(chunk), np.uint32))
    row_bytes = chunks.bytes_in(rows)
    most_chunks = max(1, min(_MOST_CHUNKS, _MOST_REPLICATES // chunk.size, _MOST_KEPT_BYTES // row_bytes))

    def loop(arrays: list[Array], seed: Array, tallies: Tallies, numbers: Numbers, n_chunks: Array) -> PyTree:
        def add_chunk(i: Array, state: PyTree) -> PyTree:
            new, *rows = compute(arrays, seed, numbers.columns(i * chunk.members, chunk.members))
            return merge([state[0], new]), *jax.tree.map(lambda all, one: all.at[:, i].set(one), [*state[1:]], rows)

        # `n_chunks` is traced, so a shorter call compiles nothing, and leaves the ends of these buffers empty.
        buffers = jax.tree.map(lambda s: jnp.zeros((chunk.groups, most_chunks, *s.shape[1:]), s.dtype), rows)
        tallies, declined, kept = jax.lax.fori_loop(0, n_chunks, add_chunk, (tallies, *buffers))
        return tallies, declined.sum(axis=(1, 2), dtype=jnp.int32), declined, kept

    # Each device runs the loop on groups of its own, so the devices never need to communicate.
    function, shardings = loop, _input_shardings(devices)
    divided = shardings[2]
    if len(devices) > 1:
        specs = tuple(sharding.spec for sharding in shardings)
        function = jax.shard_map(loop, mesh=divided.mesh, in_specs=specs, out_specs=divided.spec, check_vma=False)
    jitted = jax.jit(function, in_shardings=shardings, out_shardings=divided)

    n_groups = chunk.groups * len(devices)
    tallies = jax.tree.map(lambda s: jax.ShapeDtypeStruct((n_groups, *s.shape[1:]), s.dtype), tallies)
    numbers = form.shapes(n_groups, most_chunks * chunk.members)
    return (
        jitted.trace(arrays, seed, tallies, numbers, jax.ShapeDtypeStruct((), np.int32)),
        _zeros(tallies),
        most_chunks,
    )


@functools.cache
def _input_shardings(devices: tuple[Any, ...]) -> tuple[jax.NamedSharding, ...]:
    """Every device has the whole job and seed, its own groups' tallies and numbers, and the number of chunks."""
    mesh = jax.sharding.Mesh(devices, ("groups",), axis_types=(jax.sharding.AxisType.Auto,))
    whole, divided = jax.NamedSharding(mesh, jax.P()), jax.NamedSharding(mesh, jax.P("groups"))
    return whole, whole, divided, divided, whole


@functools.lru_cache(maxsize=256)
def _compile_loop(
    signature: Hashable, chunk: Chunk, devices: tuple[Any, ...], form: type[Numbers], effort: Effort
) -> tuple[Future[Compiled], Tallies, int]:
    platform = devices[0].platform
    traced, empty, most_chunks = trace(signature, chunk, devices, platform, form)
    return compiling.compile_later(traced, effort, platform), empty, most_chunks


code_space.caches.append(_compile_loop.cache_clear)
