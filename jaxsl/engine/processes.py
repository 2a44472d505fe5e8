"""Under `jax.distributed`, each process computes a shard by itself, and they exchange only their records."""

import io
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxsl.files import storage


def from_every_process(content: Any) -> list[Any]:
    """Each process's `content`, in order. All processes must call this together."""
    if jax.process_count() == 1:
        return [content]
    storage.dump(content, buffer := io.BytesIO())
    mine = np.frombuffer(buffer.getbuffer(), np.uint8)
    sizes = multihost_utils.process_allgather(np.int64(len(mine)))
    padded = multihost_utils.process_allgather(np.pad(mine, (0, sizes.max() - len(mine))))
    return [
        storage.parse(io.BytesIO(row[:size].tobytes()), "A message") for row, size in zip(padded, sizes, strict=True)
    ]
