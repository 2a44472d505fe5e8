"""JAX's persistent compilation cache, which lets a repeated command or script skip compiling."""

import os
import sys
from contextlib import suppress
from pathlib import Path


def cache_compilations(folder: str | os.PathLike[str] | None = None) -> None:
    """Keep every compiled program on disk, so that later processes which call this too need not compile it again.

    It turns on JAX's own cache for the whole process. A cache holds code, so choose a folder that only you can write.

    Args:
        folder: By default `JAX_COMPILATION_CACHE_DIR`, or else the one that the command line uses.
    """
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    folder = Path(folder or os.environ.get("JAX_COMPILATION_CACHE_DIR") or _user_cache() / "jaxsl").expanduser()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(f"The folder {folder} cannot be made: {error.strerror}. Choose another.") from error
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()  # JAX decides at its first compilation whether it has a cache


def keep_compilations() -> None:
    """The same for the command line, which has yet to import JAX. The user's own variables win."""
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    with suppress(OSError, RuntimeError):  # with no home, or a read-only one, every run compiles
        folder = _user_cache() / "jaxsl"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)


def _user_cache() -> Path:
    if chosen := os.environ.get("XDG_CACHE_HOME"):
        return Path(chosen)
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData" / "Local")
    return Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")
