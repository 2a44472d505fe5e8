"""`jaxsl info`."""

import platform
import re
from importlib import metadata

from jaxsl.version import __version__

_LIBRARIES = (
    *("jax", "jaxlib", "equinox", "optax", "jaxtyping", "numpy", "scipy"),
    *("pandas", "matplotlib", "typer", "scikit-learn", "pyarrow"),
)
_NO_GPU = """
JAX sees no GPU. To use an NVIDIA card, which needs Linux or WSL2:
  pip install --upgrade "jaxsl[cuda]"    or "jaxsl[cuda12]", if nvidia-smi shows a driver older than 580
  JAX_PLATFORMS=cuda jaxsl info          shows JAX's own error, if the card is still not listed
Check also that JAX_PLATFORMS and CUDA_VISIBLE_DEVICES do not hide it."""


def info() -> None:
    """Show versions, devices and the compilation cache.

    If JAX sees no GPU, this says how to get one working: mostly, by installing jaxsl[cuda], or jaxsl[cuda12] for a
    driver older than 580.

    \b
    Will a study run on the GPU?
      jaxsl info

    \b
    What to attach to a bug report:
      jaxsl info > info.txt
    """
    import jax

    from jaxsl.runtime.cores import cpu_cores
    from jaxsl.runtime.devices import memory_of

    installed = {re.sub(r"[-_.]+", "-", str(d.name)).lower(): d.version for d in metadata.distributions()}
    plugins = {name: version for name, version in installed.items() if re.fullmatch(r"jax-cuda\d+-plugin", name)}
    versions = {"Python": platform.python_version(), "jaxsl": __version__}
    versions |= {name: installed.get(name, "not installed") for name in _LIBRARIES} | plugins
    _section("Versions", versions | {"system": platform.platform()})

    try:
        devices, rows = jax.local_devices(), {}
    except (RuntimeError, AssertionError) as error:  # the latter if JAX_PLATFORMS names only absent hardware
        devices, rows = [], {"none": f"JAX could not start. {error} Check JAX_PLATFORMS."}
    for device in devices:
        kind = f"{cpu_cores()} cores" if device.platform == "cpu" else device.device_kind
        rows[f"{device.platform}:{device.id}"] = f"{kind}, {memory_of(device) / 2**30:,.1f} GiB"
    _section("Devices", rows)

    settings = jax.config.values
    folder = settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"]
    print(f"Compilation cache: {folder or 'off'}")
    if all(device.platform != "gpu" for device in devices):
        print(_NO_GPU)


def _section(title: str, rows: dict[str, str]) -> None:
    width = max(map(len, rows))
    print(f"{title}:", *(f"  {name:<{width}}  {text}" for name, text in rows.items()), "", sep="\n")
