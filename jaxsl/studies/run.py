"""How every study is run, and the record that its results are computed from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxsl.core.checks import check_whole
from jaxsl.engine.job import NO_REPLICATE, Job
from jaxsl.engine.runner import Task
from jaxsl.engine.schedule import advance
from jaxsl.engine.tallies import Tallies


@dataclass(frozen=True)
class Record:
    kind: str
    settings: dict[str, Any]
    arrays: dict[str, Any]
    """What does not change during the run, such as the test points."""
    seed: int = 0
    replicates: int = 0
    tallies: Any = None
    kept: Any = None


class Plan:
    def __init__(self, replicates: int, seed: int, chunk_size: int | None, progress: bool | None) -> None:
        self.replicates = check_whole("replicates", replicates, low=2, high=NO_REPLICATE)
        self.seed = check_whole("seed", seed, high=2**63 - 1)
        self.chunk_size = None if chunk_size is None else check_whole("chunk_size", chunk_size, low=1)
        self.progress = progress

    def execute(self, jobs: Sequence[Sequence[Job]], collect: Callable[[list[Tallies]], Any], blank: Record) -> Record:
        """Run one task for each list of jobs. `collect` arranges their tallies as the record holds them."""
        tasks = [Task(ways, self.replicates, self.chunk_size) for ways in jobs]
        done = max(advance(tasks, self.replicates, self.seed, self.progress))
        tallies, kept = collect([task.tallies() for task in tasks]), [task.kept() for task in tasks]
        return replace(blank, seed=self.seed, replicates=done, tallies=tallies, kept=kept)
