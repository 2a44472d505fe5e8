"""The devices that a study will run on."""

from collections.abc import Callable
from typing import Any

import jax

from jaxsl.runtime.memory import host_memory

_LEAST_PRODUCTS = 2**28  # NumPy takes a hundredth of a second for fewer


def local_devices() -> tuple[Any, ...]:
    """This process's devices, or the one chosen with `jax.default_device`."""
    chosen = jax.default_device.value
    if chosen is None or isinstance(chosen, str):
        return tuple(jax.local_devices(backend=chosen))
    return (chosen,)


def planned_device() -> Any:
    """The device that chunks are sized for and fitters are chosen for. A stand-in for a GPU can take its place."""
    return local_devices()[0]


def on_cpu() -> bool:
    return planned_device().platform == "cpu"


def on_one_cpu() -> bool:
    return on_cpu() and len(local_devices()) == 1


def repays_copying(products: int) -> bool:
    """Whether a one-off computation with this many multiplications should leave NumPy for a GPU."""
    return not on_cpu() and products >= _LEAST_PRODUCTS


def device_memory() -> int:
    return memory_of(planned_device())


def memory_of(device: Any) -> int:
    """Bytes that JAX can use on a device. A CPU reports none."""
    return (device.memory_stats() or {}).get("bytes_limit") or host_memory()


def cpu_barrier(arrays: Any) -> Any:
    """Keeps a CPU from fusing these into their users, where its fused loop is slow. A GPU would pay a pass for it."""
    return jax.lax.optimization_barrier(arrays) if on_cpu() else arrays


def gpu_barrier(arrays: Any) -> Any:
    """Keeps the compiler from reducing constants itself, which takes it many seconds on a GPU's large chunks."""
    return arrays if on_cpu() else jax.lax.optimization_barrier(arrays)


def unbatched_on_cpu(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, of which a CPU takes one at a time if a `vmap` surrounds it. It has no gradient."""
    return (jax.custom_batching.sequential_vmap(function) if on_cpu() else function)(*arguments)


def in_turn_on_cpu(function: Callable[..., Any], *batches: Any) -> Any:
    """Like `vmap`. A CPU takes one at a time, so that its arrays stay in the cache and its loops end when they can."""
    return jax.lax.map(lambda one: function(*one), batches) if on_cpu() else jax.vmap(function)(*batches)
