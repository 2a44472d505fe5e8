"""Keeps a process that compiles many programs from crashing.

Linux allows a process about 65,000 memory maps, and each compiled program holds hundreds until it leaves JAX's
caches. At the limit, the compiler dies with a segmentation fault.
"""

import gc
from collections.abc import Callable
from pathlib import Path

import jax

_LIMIT, _MAPS = Path("/proc/sys/vm/max_map_count"), Path("/proc/self/maps")
_LEAST_MAPS = 250  # of a study's program
_ADVICE = (
    "Each value of an integer key, such as hidden, is a program: split the grid into several studies, or raise "
    "vm.max_map_count."
)

caches: list[Callable[[], None]] = []
"""Functions that drop compiled programs held outside JAX."""


def share_used() -> float:
    if not _LIMIT.exists():
        return 0.0
    return _MAPS.read_bytes().count(b"\n") / int(_LIMIT.read_text())


def check_programs(count: int) -> None:
    """Refuse at once what `make_room` would refuse after many minutes of compiling."""
    if _LIMIT.exists() and count > (most := int(_LIMIT.read_text()) // _LEAST_MAPS):
        raise ValueError(f"This needs {count:,} compiled programs, and the limit here is {most:,}. {_ADVICE}")


def make_room() -> None:
    """Call before compiling. Programs that are dropped compile again when they are next needed."""
    if share_used() < 0.7:
        return
    for clear in (*caches, jax.clear_caches):
        clear()
    gc.collect()
    if share_used() > 0.9:
        raise ValueError(
            f"This needs more compiled programs at once than Linux's limit of {int(_LIMIT.read_text()):,} memory maps "
            f"allows. {_ADVICE}"
        )
