"""The draws of a job that fits models: from a chunk's keys to its training sets."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import equinox as eqx
import jax
from jaxtyping import PRNGKeyArray

from jaxsl.core.arrays import TrainingSet
from jaxsl.engine.job import Keys
from jaxsl.fitters.training_sets import DrawnSets, Resamples, TrainingSets
from jaxsl.sources.base import Source
from jaxsl.sources.padded import Rows
from jaxsl.sources.resampled import Resampled
from jaxsl.studies.shared.sampling import sample


class Drawn(NamedTuple):
    keys: Keys
    values: Any
    """After the last draw, `Rows` of the pool, or a `TrainingSet`; with a first axis over the sets."""
    rows: Rows | None = None
    """Beside a `TrainingSet` from a subclass of `Resampled`, the rows that it was made from."""

    def training_sets(self, pool: TrainingSet | None) -> TrainingSets:
        if pool is not None and isinstance(self.values, Rows):
            return Resamples(self.keys.learner, pool, *self.values)
        return DrawnSets(self.keys.learner, self.values)


class ForEachSet(eqx.Module):
    """Maps `function(input_key, label_key, what the last draw gave)` over a chunk."""

    function: Callable[..., Any]
    users_code: Hashable = eqx.field(default=(), static=True)

    def __call__(self, before: Keys | Drawn) -> Drawn:
        keys, values = (before, None) if isinstance(before, Keys) else before[:2]
        return Drawn(keys, jax.vmap(self.function)(keys.inputs, keys.labels, values))


class Unpadded(eqx.Module):
    """The only draw of a source whose training sets keep their own size."""

    source: Source
    users_code: Hashable = eqx.field(default=(), static=True)

    def __call__(self, keys: Keys) -> Drawn:
        def one_set(input_key: PRNGKeyArray, label_key: PRNGKeyArray) -> tuple[Any, Rows | None]:
            rows = Rows(self.source.rows(input_key)) if isinstance(self.source, Resampled) else None
            return (rows, None) if type(self.source) is Resampled else (sample(self.source, input_key, label_key), rows)

        return Drawn(keys, *jax.vmap(one_set)(keys.inputs, keys.labels))


def pool_of(source: Source) -> TrainingSet | None:
    return source.pool if isinstance(source, Resampled) else None
