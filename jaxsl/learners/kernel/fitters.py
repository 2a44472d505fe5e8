"""Kernel ridge: one reduction of the centred kernel matrix `K` solves `(K + l2 I) beta = y` for every `l2`.

It applies to three or more penalties. It declines a training set for which the least of them is so small beside `K`
that under five digits would be left.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxsl.base.fitter import Fitter, Survey, fast_path
from jaxsl.base.one_fit import Cells, OneFit, fields_for
from jaxsl.data.arrays import TrainingSet
from jaxsl.learners.kernel.model import KernelRidge
from jaxsl.runtime.pytrees import replace
from jaxsl.solvers.ridge_batches import solve_penalised

_MAX_CONDITION = 1e11


class KernelPath(OneFit):
    name = "kernel_path"

    model: KernelRidge
    l2: Float[Any, " cells"]

    def fit_cells(self, key: PRNGKeyArray, data: TrainingSet, points: Array) -> Cells:
        kernel = self.model._similarities(points, data.x)
        problem = self.model._dual_problem(kernel[: len(data.y)], data.y, data.weights)
        beta, lowest = solve_penalised(problem.matrix[None], problem.right[None], self.l2)
        dual_coef = beta[0] * problem.root_weights[None]
        dual_coef -= self.model.intercept * jnp.outer(dual_coef.sum(axis=1), data.weights / data.weights.sum())
        outputs = problem.y_mean + dual_coef @ (kernel - problem.kernel_means[None]).T
        accepted = (lowest[0] > 0) & (problem.scale <= _MAX_CONDITION * self.l2.min()) & jnp.isfinite(outputs).all()
        return Cells(outputs, jnp.int32(0), accepted)


@fast_path(KernelRidge, sweeps=("l2",), extras=("noise",))
def kernel_fitters(models: Sequence[KernelRidge], survey: Survey) -> Iterator[Fitter]:
    l2 = np.array([model.l2 for model in models], float)
    if len(l2) >= 3 and l2.min() > 0:
        pooled = survey.pooled and len(survey.x) <= survey.n_rows
        yield KernelPath(**fields_for(survey, pooled), model=replace(models[0], l2=1.0), l2=l2)
