"""Best subsets: one search finds the columns of every size, and each size is solved by its normal equations.

It applies to any training sets, and declines one in which some size's columns are ill-conditioned or dependent.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from jaxsl.base.fitter import Fits, Fitter, Survey, fast_path
from jaxsl.base.one_fit import Cells, OneFit, fields_for
from jaxsl.base.training_sets import TrainingSets
from jaxsl.data.arrays import TrainingSet
from jaxsl.learners.linear.fitters.coefficients import as_fits, solve_sums, sums_of
from jaxsl.learners.subset.model import BestSubset, Centred
from jaxsl.runtime.precision import condition_limit
from jaxsl.runtime.pytrees import replace
from jaxsl.solvers.whitening import solve_checked


class SubsetSizes(OneFit):
    name = "subset_sizes"

    model: BestSubset
    sizes: Int[Any, " cells"]
    largest: int

    def fit_cells(self, key: PRNGKeyArray, data: TrainingSet, points: Array) -> Cells:
        centred = Centred.of(data.x, targets := self.model.targets(data.y, data.weights), data.weights)
        weighted = centred.columns.T * data.weights[None]
        gram, right = weighted @ centred.columns, weighted @ centred.targets

        def solve(chosen: Array) -> tuple[Array, Array]:
            columns, is_real = jnp.nonzero(chosen, size=self.largest)[0], jnp.arange(self.largest) < chosen.sum()
            own = jnp.where(
                is_real[:, None] & is_real[None], gram[columns[:, None], columns[None]], jnp.eye(self.largest)
            )
            slope, condition = solve_checked(own, (right[columns] * is_real[:, None]).T, jnp.diagonal(own))
            return jnp.zeros_like(right).at[columns].add(slope.T), condition

        slopes, condition = jax.vmap(solve)(self.model._choose(centred, data.weights, self.sizes))
        means = jnp.einsum("pd,cdk->cpk", points - centred.centre[None], slopes) + centred.level[None, None]
        return Cells(
            self.model.output(means), self.model.status_of(targets), (condition <= condition_limit(float)).all()
        )


@fast_path(BestSubset, sweeps=("size",), extras=("coefficients",))
def best_subset_fitters(models: Sequence[BestSubset], survey: Survey) -> Iterator[Fitter]:
    sizes = np.array([model.size for model in models])
    if survey.extra:
        yield from [] if models[0].is_classifier else [SubsetEstimates(replace(models[0], size=0), sizes)]
    elif (largest := max(int(sizes.max()), 1)) < survey.n_train:
        yield SubsetSizes(**fields_for(survey), model=replace(models[0], size=0), sizes=sizes, largest=largest)


class SubsetEstimates(Fitter):
    name = "subset_sizes"

    model: BestSubset
    sizes: Int[Any, " cells"]

    def __call__(self, sets: TrainingSets) -> Fits:
        def of_set(x: Array, y: Array, weights: Array) -> tuple[Array, Array]:
            centred = Centred.of(x, y[:, None], weights)
            return jnp.hstack([centred.columns, centred.targets]), self.model._choose(centred, weights, self.sizes)

        data = sets.arrays()
        rows, chosen = jax.vmap(of_set)(*data)
        sums = sums_of(rows, data.weights, centred=False)
        return as_fits(*solve_sums(sums, jnp.zeros(chosen.shape), chosen, sums.weight[:, None] - self.sizes[None] - 1))
