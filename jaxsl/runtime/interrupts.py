"""Keeps Ctrl-C from abandoning a compilation.

JAX compiles in a thread of its own. If the wait for it is interrupted, that thread runs on while Python shuts down,
and the process dies with a segmentation fault. So the KeyboardInterrupt is raised when the compilation ends.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax.monitoring

_COMPILING = "/jax/core/compile/backend_compile_duration"


@contextmanager
def finishing_compilations() -> Iterator[None]:
    """JAX reports the start and the end of every compilation, so this also covers those of single operations.

    A program that has its own handler for Ctrl-C keeps it.
    """
    pressed: list[int] = []

    def hold(number: int, _frame: Any) -> None:
        pressed.append(number)

    def started(event: str, *_: Any, **__: Any) -> None:
        if event == _COMPILING and _handler_is(signal.default_int_handler):
            signal.signal(signal.SIGINT, hold)

    def ended(event: str, *_: Any, **__: Any) -> None:
        if event == _COMPILING and _handler_is(hold):
            signal.signal(signal.SIGINT, signal.default_int_handler)
            if pressed:
                pressed.clear()
                raise KeyboardInterrupt

    if not _handler_is(signal.default_int_handler):
        yield
        return
    jax.monitoring.register_scalar_listener(started)
    jax.monitoring.register_event_duration_secs_listener(ended)
    try:
        yield
    finally:
        jax.monitoring.unregister_scalar_listener(started)
        jax.monitoring.unregister_event_duration_listener(ended)
        ended(_COMPILING)


def _handler_is(handler: Any) -> bool:
    """Only the main thread receives signals, or may change their handlers."""
    return threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGINT) is handler
