"""Finds NVIDIA GPUs without JAX, and says why JAX may not be using them."""

import os
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

_DRIVER_FOLDER = Path("/proc/driver/nvidia")
_LEAST_DRIVER = {13: 580, 12: 525}
_INSTALL = {13: 'pip install --upgrade "jaxsl[cuda]"', 12: 'pip install --upgrade "jaxsl[cuda12]"'}


class _Found(NamedTuple):
    names: list[str]
    driver: int | None = None
    failure: str | None = None


def unused_gpu(plugins: Mapping[str, str], jaxlib: str) -> str | None:
    """What to tell someone whose JAX has no GPU, given the versions of its CUDA plugins. `None` if there is none."""
    found = _ask_nvidia_smi()
    names = found.names or [f"at {path.name}" for path in sorted(_DRIVER_FOLDER.glob("gpus/*"))]
    if names:
        remedies = "".join(f"\n  {remedy}" for remedy in _remedies(found, plugins, jaxlib))
        return f"An NVIDIA GPU is present ({', '.join(dict.fromkeys(names))}), but JAX cannot use it.{remedies}"
    return found.failure and f"If this machine has an NVIDIA GPU, JAX cannot use it.\n  {found.failure}"


def _ask_nvidia_smi() -> _Found:
    command = "nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"
    try:
        answer = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=20, check=False)
    except FileNotFoundError:
        return _Found([])
    except (OSError, subprocess.TimeoutExpired) as error:
        said = str(error)
    else:
        if answer.returncode == 0:
            gpus = re.findall(r"^(.+), (\d+)[\d.]*\s*$", answer.stdout, re.MULTILINE)
            return _Found([name for name, _ in gpus], int(gpus[0][1]) if gpus else None)
        said = " ".join((answer.stdout + answer.stderr).split())
    return _Found([], failure=f"nvidia-smi failed ({said}). Reinstall the NVIDIA driver, or reboot after an update.")


def _remedies(found: _Found, plugins: Mapping[str, str], jaxlib: str) -> list[str]:
    if sys.platform != "linux":
        return ["JAX supports CUDA only on Linux. On Windows, install jaxsl under WSL2."]
    remedies = [found.failure] if found.failure else []
    if (platforms := os.environ.get("JAX_PLATFORMS")) and not re.match("cuda|gpu", platforms):
        remedies.append(f"JAX_PLATFORMS={platforms} chooses another device. Unset it.")
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1", "NoDevFiles"):
        remedies.append(f"CUDA_VISIBLE_DEVICES={visible!r} hides the GPU. Unset it, or ask your scheduler for a GPU.")
    usable = [cuda for cuda, least in _LEAST_DRIVER.items() if found.driver is None or found.driver >= least]
    if not usable:
        remedies.append(f"Driver {found.driver} is too old. Install {_LEAST_DRIVER[13]} or newer, then: {_INSTALL[13]}")
    elif all(plugins.get(f"jax-cuda{cuda}-plugin") != jaxlib for cuda in usable):
        remedies.append(f"No CUDA plugin for jaxlib {jaxlib} and this driver is installed. Run: {_INSTALL[usable[0]]}")
    return remedies or [
        "JAX's CUDA plugin is installed but did not start. Unset LD_LIBRARY_PATH, which can hide its libraries, and "
        "run `JAX_PLATFORMS=cuda jaxsl info` to see JAX's own error."
    ]
