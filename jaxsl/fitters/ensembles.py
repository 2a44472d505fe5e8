"""Bagging: the first `m` members of the largest ensemble are the ensemble of size `m`.

It also gives each ensemble's diversity, the mean squared distance of its members' predictions from their mean. It
applies to any training sets, and declines none.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from jaxsl.core.arrays import TrainingSet
from jaxsl.fitters.base import Fitter, Survey
from jaxsl.fitters.one_fit import Cells, OneFit, fields_for
from jaxsl.fitters.table import fast_path
from jaxsl.models.bagging import Bagging


class Prefixes(OneFit):
    name = "ensemble_prefixes"

    largest: Bagging
    members: Int[Any, " cells"]

    def fit_cells(self, key: PRNGKeyArray, data: TrainingSet, points: Array) -> Cells:
        params, statuses, _ = self.largest._train_members(key, data)
        predictions = self.largest._member_predictions(params, points)

        def means(values: Array) -> Array:
            sums = jnp.cumsum(values, axis=0)[self.members - 1] if len(self.members) > 1 else values.sum(axis=0)[None]
            return sums / self.members.reshape(-1, *[1] * (values.ndim - 1))

        gaps = predictions - predictions[:1]  # from one member, so that the squares do not cancel
        diversity = jnp.maximum(means(gaps**2) - means(gaps) ** 2, 0).reshape(len(self.members), len(points), -1)
        outputs = jnp.log(means(predictions)) if self.largest.is_classifier else means(predictions)
        return Cells(outputs, jax.lax.cummax(statuses)[self.members - 1], diversity=diversity.sum(axis=-1))


@fast_path(Bagging, sweeps=("members",), for_any_source=True, extras=("noise",))
def ensemble_fitters(models: Sequence[Bagging], survey: Survey) -> Iterator[Fitter]:
    members = np.array([model.members for model in models])
    largest = models[int(members.argmax())]
    yield Prefixes(**fields_for(survey, may_pad=largest.heeds_weights), largest=largest, members=members)
