"""The numeric settings that drivers run under."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsl.core.checks import is_traced
from jaxsl.core.interrupts import finishing_compilations


@contextmanager
def full_precision() -> Iterator[None]:
    """Allow float64, and keep a GPU from multiplying float32 in TF32, which has about three digits.

    Both settings are local to the thread and restored on exit. The float64 scope is only sound when it is
    outermost, and arrays that leave it decay to float32. So drivers enter it and return NumPy, and the pure
    layer never enters it. All that drivers compile is compiled here, so this is also where Ctrl-C is made safe.
    """
    with jax.enable_x64(True), jax.default_matmul_precision("highest"), finishing_compilations():
        yield


def refuse_tracers(*arguments: Any) -> None:
    if is_traced(arguments):
        raise ValueError(
            "This function cannot run inside jit, vmap or grad. "
            "Use the pure layer there: model.train(key, x, y, weights) and model.apply(params, x)."
        )


def check_dtype(dtype: Any) -> str:
    """The name of a supported floating-point type."""
    for name in ("float64", "float32"):
        if np.dtype(name) == dtype:
            return name
    raise ValueError(f"dtype must be 'float64' or 'float32', got {dtype!r}.")


def condition_limit(dtype: Any) -> float:
    """The largest condition number at which a fast path still keeps 60% of its digits."""
    return np.finfo(dtype).eps.item() ** -0.4


def floating(x: Any) -> jax.Array:
    """`x` as floats, keeping the caller's precision. Powers of integers would overflow."""
    x = jnp.asarray(x)
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(float)
