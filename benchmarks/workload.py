"""What a benchmark consists of."""

import importlib.util
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

Answer = dict[str, np.ndarray]


class Peer(NamedTuple):
    name: str
    needs: str
    """The module without which it is left out."""
    run: Callable[[int], Answer]
    count: int
    target: float | None
    by_cpu_time: bool = False
    """For a loop on one thread that could as well run on every core, where wall time would favour jaxsl."""

    @property
    def available(self) -> bool:
        return importlib.util.find_spec(self.needs) is not None


class Work(NamedTuple):
    """The least that one training set takes, by the best method known."""

    flops: float
    random_words: float = 0
    """Of 64 bits."""
    functions: float = 0
    """Evaluations of exp, log, sin or tanh."""


class Workload(NamedTuple):
    run: Callable[..., Any]
    """The public call, given the number of training sets and any further keywords."""
    count: int
    """Training sets per timed run. A cross-validation counts as one."""
    work: Work
    peers: list[Peer]


def disagreement(result: Any, answer: Answer, count: int) -> float:
    """The largest gap between a peer's answer and ours, as a share of what is allowed.

    Peers draw their own training sets, so a study may differ by five standard errors, in its reliable cells.
    A cross-validation uses the same folds, and may differ by one part in 10,000.
    """
    gaps = []
    for name, theirs in answer.items():
        if not hasattr(result, "pointwise"):
            gaps.append(np.abs(theirs / attrgetter(name)(result) - 1).max() / 1e-4)
            continue
        detail = name in result.details
        ours = result.details[name] if detail else getattr(result, name)
        stderr = result.details_stderr[name] if detail else getattr(result.stderr, name)
        allowed = 5 * stderr * np.sqrt(1 + result.replicates / count)
        gaps.append((np.abs(theirs - ours) / allowed)[~result.unreliable].max())
    return float(np.max(gaps))


def duration(seconds: float) -> str:
    scale, unit = next(((s, u) for s, u in ((1, "s"), (1e-3, "ms"), (1e-6, "us")) if seconds >= s), (1e-9, "ns"))
    return f"{seconds / scale:.3g} {unit}"
