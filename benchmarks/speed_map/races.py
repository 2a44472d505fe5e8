"""Times one public call of jaxsl's beside its peers, and checks that their answers agree."""

import resource
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxsl as sl
from benchmarks import machine
from benchmarks.speed_map.designs import Design, Rows
from benchmarks.speed_map.learners import ITERATIVE, Learner, Peer

Figures = dict[str, Any]

_COUNTS = 1000, 300, 100, 30, 10  # of training sets, as papers use
_CALL_NANOSECONDS = 1e9
_NANOSECONDS_PER_INPUT = 25  # to draw it
_PEER_SECONDS = 0.2  # a peer gets no further training set after this long
_MOST_PEER_SETS = 20


class PeerResult(NamedTuple):
    name: str
    seconds: float
    """Per training set."""
    gap: float
    """Between its answer and jaxsl's, as a share of what is allowed."""
    may_stop_short: bool = False
    """An iterative solver's default tolerance can leave it far from the answer. Its time counts all the same."""


class Race(NamedTuple):
    run: Callable[[int], Any]
    """The public call, given the number of training sets."""
    count: int
    peers: Callable[[Any], Iterator[PeerResult]]
    """Times each peer, and checks it against the result of `run`."""
    calls: int = 2
    """The last one is compared with the peers. So with 1, jaxsl's time includes compiling."""
    undefined: str | None = None


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    """In CPU seconds, which other work on the machine hardly changes. A GPU's work shows only in wall time."""
    return machine.timed(function, time.process_time if on_cpu() else time.perf_counter)


def measure(race: Race) -> Iterator[Figures]:
    """The figures as they become known, so that a race that is cut short keeps those that it has."""
    if race.undefined:
        yield {"outcome": "undefined", "reason": race.undefined}
        return
    before = _peak_bytes()
    yield {"stage": "the first call", "sets": race.count}
    try:
        seconds, result = timed(lambda: race.run(race.count))
    except ValueError as refusal:
        yield {"outcome": "refused", "reason": str(refusal)}
        return
    yield {"stage": "the second call", "first_call": seconds}
    if race.calls == 2:
        seconds, result = timed(lambda: race.run(race.count))
    fitters = getattr(result, "fitted_by", {})
    yield {"stage": "a peer", "seconds": seconds / race.count, "peak": _peak_bytes() - before, "fitted_by": fitters}
    peers = []
    for peer in race.peers(result):
        peers.append(peer._asdict())
        yield {"peers": peers}
    yield {"outcome": "timed" if all(peer["gap"] <= 1 or peer["may_stop_short"] for peer in peers) else "disagrees"}


def _peak_bytes() -> int:
    if not on_cpu():
        return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def study_race(learner: Learner, rows: int, columns: int, resampled: bool = False) -> Race:
    """A bias-variance study, of as many training sets as should take about a second."""
    design = Design(learner.response, rows, columns, resampled)
    each = learner.nanoseconds + _NANOSECONDS_PER_INPUT * rows * columns
    count = next((count for count in _COUNTS if count * each <= _CALL_NANOSECONDS), _COUNTS[-1])

    def run(count: int) -> Any:
        return sl.bias_variance(learner.model, design.source, grid=learner.grid, replicates=count, progress=False)

    return Race(run, count, partial(_race_on_replicates, learner, design), undefined=learner.undefined)


def _race_on_replicates(learner: Learner, design: Design, study: Any) -> Iterator[PeerResult]:
    """The peers fit the very training sets that the study drew, and are charged for drawing their own in NumPy."""
    scorer, known = design.scorer(study), _known_errors(study, learner.grid)
    drawing = min(timed(design.draw)[0] for _ in range(3))

    @cache
    def training_set(number: int) -> Rows:
        replicate = sl.replay(design.source, number)
        return np.array(replicate.x), np.array(replicate.y, int if design.response == "classes" else float)

    def race(peer: Peer) -> PeerResult:
        # The known replicates are the study's worst, which would bias a comparison of means.
        numbers = range(study.replicates) if peer.tolerance is None else list(known)
        times, errors = [], {}
        for number in numbers[:_MOST_PEER_SETS]:
            seconds, predictions = timed(partial(peer.predict, *training_set(number), scorer.x))
            times.append(seconds)
            errors[number] = scorer(predictions)
            if sum(times) > _PEER_SECONDS * (5 if len(times) == 1 else 1):  # a first fit may load libraries
                break
        if peer.tolerance is None:
            gap = _gap_between_means(study, np.array(list(errors.values())))
        else:
            shares = [errors[number][cell] / ours - 1 for number in errors for cell, ours in known[number].items()]
            gap = np.abs(shares).max() / peer.tolerance
        return PeerResult(
            peer.name, drawing + float(np.mean(times[1:] or times)), float(gap), peer.tolerance == ITERATIVE
        )

    return map(race, learner.peers)


def _known_errors(study: Any, grid: dict[str, np.ndarray] | None) -> dict[int, dict[int, float]]:
    """The test errors that the study has kept, by replicate and place in the grid. The best known come first.

    A study keeps them for its worst replicates, which are all of them up to 64. So the timed call itself is checked.
    """
    settings = [{key: value} for key, values in (grid or {}).items() for value in values.tolist()] or [None]
    by_cell = [study.extremes(setting, count=64) for setting in settings]
    numbers = Counter(number for errors in by_cell for number in sorted(errors))
    return {
        number: {cell: errors[number] for cell, errors in enumerate(by_cell) if number in errors}
        for number, _ in numbers.most_common()
    }


def _gap_between_means(study: Any, errors: np.ndarray) -> float:
    """A random learner's mean test error may differ by five standard errors."""
    allowed = 5 * study.stderr.error * np.sqrt(1 + study.replicates / len(errors))
    return float(np.max(np.abs(errors.mean(axis=0) - study.error) / allowed))
