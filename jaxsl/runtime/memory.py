"""How much memory this process may use, and the refusal of requests that need more."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import jax

_PROCESS, _CGROUPS = Path("/proc/self"), Path("/sys/fs/cgroup")
_MOST_ENTRIES = 2**31
_COPIES = 4  # of an array that is drawn: its random bits, its values, and NumPy's copies
_RESERVE = 2**28  # for compiling, and for the stacks of threads that are yet to start


def host_memory() -> int:
    """Bytes for our arrays: the machine's memory, or what is left under a lower limit on this process."""
    machine = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**34
    left = []
    with suppress(OSError):  # only Linux has these files
        status, limits = (_PROCESS / "status").read_text(), (_PROCESS / "limits").read_text()
        used = {name: 1024 * int(size) for name, size in re.findall(r"(Vm\w+):\s+(\d+) kB", status)}
        for name, counted in ("address space", "VmSize"), ("data size", "VmData"):  # ulimit -v and ulimit -d
            left += [int(limit) - used.get(counted, 0) for limit in re.findall(rf"Max {name}\s+(\d+)", limits)]
        left += [limit - used.get("VmRSS", 0) for limit in _cgroup_limits() if limit < machine]
    # The reserve never takes more than half, so that a small study still runs close to a limit.
    return min([machine, *(max(size - _RESERVE, size // 2, 0) for size in left)])


def _cgroup_limits() -> Iterator[int]:
    """Containers and Slurm limit memory through a control group, which may be any ancestor of the process's own."""
    for line in (_PROCESS / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # version 1 or 2
        own = Path(path.lstrip("/"))
        for group in own, *own.parents:
            with suppress(OSError, ValueError):  # a container sees only the root, and "max" means no limit
                yield int((_CGROUPS / controllers / group / name).read_text())


def check_room(what: str, rows: int, columns: int, remedy: str) -> None:
    """Raise unless a table of this size can be drawn. `what` is the subject of the message."""
    size = f"{what} has {rows:,} x {columns:,} entries"
    if rows * columns > _MOST_ENTRIES:
        raise ValueError(f"{size}, and the limit is {_MOST_ENTRIES:,}. {remedy}")
    needed = 8 * _COPIES * rows * (columns + 2)  # each row also has a target and a weight
    if needed > (memory := host_memory()):
        raise ValueError(f"{size}, which need {against(needed, memory)}. {remedy}")


def against(needed: int, memory: int) -> str:
    """The two sizes, for a message."""
    return f"about {needed / 2**30:,.2f} GiB of memory, and this process can use {memory / 2**30:,.2f} GiB"


def ran_out(error: Exception) -> bool:
    """Whether this is NumPy's or XLA's way to say that an allocation failed."""
    if isinstance(error, jax.errors.JaxRuntimeError):
        return "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
    return isinstance(error, MemoryError)


@contextmanager
def explain_memory() -> Iterator[None]:
    """For what the checks beforehand could not foresee."""
    try:
        yield
    except Exception as error:
        if not ran_out(error):
            raise
        raise ValueError(
            "This needs more memory than the process can use. Use fewer rows, columns, test points or cells, or a "
            "smaller model, or raise the process's memory limit."
        ) from error
