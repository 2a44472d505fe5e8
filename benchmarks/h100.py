"""An H100 for a machine that has none: a stand-in that jaxsl plans for, and a target that XLA compiles for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest import mock

import jax
from jax.experimental import topologies

from jaxsl.engine.job import Job
from jaxsl.engine.run import Run
from jaxsl.runtime import devices

MEMORY = 84_942_979_072
"""Bytes, of which JAX takes three quarters."""

_SXM_CARD = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": MEMORY,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    **{f"block_dim_limit_{axis}": 2**bits - 1 for axis, bits in zip("xyz", (31, 16, 16), strict=True)},
    **{f"thread_dim_limit_{axis}": limit for axis, limit in zip("xyz", (1024, 1024, 64), strict=True)},
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "driver_version": '"13.0.0"',
    "runtime_version": '"13.0.0"',
}


class _StandIn:
    platform = "gpu"

    def memory_stats(self) -> dict[str, int]:
        return {"bytes_limit": MEMORY * 3 // 4}


@contextmanager
def planning() -> Iterator[None]:
    """Studies choose the fitters and chunks that they would on an H100, and run them on the devices that there are."""
    with mock.patch.object(devices, "planned_device", _StandIn):
        yield


class _Planned(Exception):
    pass


def with_jobs(study: Callable[[], Any], use: Callable[[list[list[Job]]], Any]) -> Any:
    """Plan a study for an H100, and in place of running it return `use` of its chains of jobs."""
    results = []

    def intercept(run: Run, _replicates: int) -> None:
        results.append(use([list(jobs) for jobs in run.chains]))
        raise _Planned

    with planning(), mock.patch.object(Run, "_start_chains", intercept), suppress(_Planned):
        study()
    return results[0]


def compile_target() -> Any:
    """A device that programs can be compiled for, but not run on. It needs JAX's CUDA plugin, and `ptxas`."""
    jax.devices()  # only this loads the plugin
    card = " ".join(f"{field}: {value}" for field, value in _SXM_CARD.items())
    config = f'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" gpu_device_info {{ {card} }}'
    config += " dnn_version_info { major: 9 minor: 10 }"
    return topologies.get_topology_desc(platform="cuda", target_config=config, topology="1x1x1").devices[0]
