"""Least squares on the best few columns."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Num, PRNGKeyArray

from jaxsl.base.classifier import EitherTask
from jaxsl.base.status import Info
from jaxsl.base.tags import Coefficients
from jaxsl.data.arrays import ROUNDING, input_matrix, mean_loss, training_arrays, weighted_mean
from jaxsl.data.checks import check_choice, check_count, count
from jaxsl.learners.subset.search import best_of_all, forward
from jaxsl.solvers.least_squares import Coordinates, least_squares, orthonormaliser

MOST_COLUMNS = 22
"""For a search of all subsets, which holds a few numbers for each."""


class SubsetParams(NamedTuple):
    centre: Float[Array, " d"]
    level: Float[Array, " K"]
    slope: Float[Array, "d K"]
    chosen: Bool[Array, " d"]


class Centred(NamedTuple):
    """A training set less its means. Rows of weight 0, and columns that vary only by rounding, are 0."""

    centre: Float[Array, " d"]
    level: Float[Array, " K"]
    columns: Float[Array, "n d"]
    targets: Float[Array, "n K"]

    @staticmethod
    def of(x: Array, targets: Array, weights: Array) -> "Centred":
        centre, level = weighted_mean(x, weights), weighted_mean(targets, weights)
        columns, targets = (jnp.where(weights[:, None] > 0, a, 0) for a in (x - centre[None], targets - level[None]))
        varies = weights @ columns**2 / weights.sum() > (ROUNDING * jnp.finfo(x.dtype).eps * centre) ** 2
        return Centred(centre, level, columns * varies[None], targets)


class BestSubset(EitherTask):
    """Least squares, with an intercept, on the `size` columns of least training error. A tie goes to the first columns.

    `coef` has every column, with 0 for those left out, and `chosen` marks the others. A classifier regresses the class
    indicators, and predicts the largest. It is meant for zero-one loss: its probabilities are those scores, cut at 0.

    Args:
        size: The number of columns.
        search: `"all"` tries every subset, of at most 22 columns. `"forward"` adds the best column, one at a time.
        task: `"regression"` or `"classification"`.

    >>> import jaxsl as sl
    >>> sl.fit(sl.BestSubset(1), [[0, 1], [1, 0], [1, 2], [0, 3]], [3, 1, 5, 7]).coef.round(9).tolist()
    [0.0, 2.0]
    """

    size: int | Int[Any, ""] = eqx.field(converter=count)
    search: str = "all"
    task: str = "regression"

    def __check_init__(self) -> None:
        check_count("size", self.size)
        check_choice("search", self.search, ("all", "forward"))

    def complexity(self) -> float:
        return float(self.size)

    def check_width(self, n_inputs: int) -> None:
        if isinstance(self.size, int | np.integer) and self.size > n_inputs:
            raise ValueError(f"size is {self.size}, but there are only {n_inputs} columns. Lower it.")
        if self.search == "all" and n_inputs > MOST_COLUMNS:
            raise ValueError(
                f"search='all' would try the 2^{n_inputs} subsets of {n_inputs} columns, and the limit is "
                f"{MOST_COLUMNS} columns. Use search='forward', or the lasso: LinearRegression(l1=...)."
            )

    def _choose(self, centred: Centred, weights: Array, sizes: Int[Any, " m"]) -> Bool[Array, "m d"]:
        """The best columns of each size."""
        columns, targets, weights = jax.lax.stop_gradient((centred.columns, centred.targets, weights))
        columns, targets = (jnp.sqrt(weights)[:, None] * part for part in (columns, targets))
        lengths, length = jnp.linalg.norm(columns, axis=0), jnp.linalg.norm(targets)
        search = best_of_all if self.search == "all" else forward
        return search(
            columns / jnp.where(lengths > 0, lengths, 1)[None], targets / jnp.where(length > 0, length, 1), sizes
        )

    def train(
        self, key: PRNGKeyArray, x: Num[Array, "n *d"], y: Array, weights: Float[Array, " n"] | None = None
    ) -> tuple[SubsetParams, Info]:
        x, y, weights = training_arrays(x, y, weights)
        self.check_width(d := x.shape[1])
        centred = Centred.of(x, targets := self.targets(y, weights), weights)
        chosen, ones = self._choose(centred, weights, jnp.reshape(self.size, 1))[0], jnp.ones(d, x.dtype)
        rounding = 2 * jnp.finfo(x.dtype).eps * jnp.abs(centred.centre)

        def solve(target: Array) -> tuple[Array, Array]:
            problem = centred.columns * chosen[None], target, weights, jnp.zeros((), x.dtype)
            return least_squares(*problem, Coordinates(ones, ones), rounding, n_padding=d - chosen.sum())

        slope, status = jax.vmap(solve, 1, (1, 0))(centred.targets)
        params = SubsetParams(centred.centre, centred.level, jnp.where(chosen[:, None], slope, 0), chosen)
        return params, Info(jnp.maximum(status.max(), self.status_of(targets)))

    def output(self, means: Float[Array, "*rows K"]) -> Array:
        if not self.is_classifier:
            return super().output(means)
        return super().output(means / jnp.maximum(means, 0).sum(axis=-1, keepdims=True))

    def apply(self, params: SubsetParams, x: Num[Array, "n *d"]) -> Float[Array, "n *K"]:
        return self.output((input_matrix(x) - params.centre[None]) @ params.slope + params.level[None])

    def describe(self, params: SubsetParams, x: Array, y: Array, weights: Array) -> dict[str, Any]:
        coef, intercept = params.slope.T, params.level - params.centre @ params.slope
        if len(coef) <= 2:  # two classes have one score, the second's lead
            coef, intercept = (part[1] - part[0] if self.is_classifier else part[0] for part in (coef, intercept))
        found = {"coef": coef, "intercept": intercept, "chosen": params.chosen}
        return found if self.is_classifier else found | self._naive_stderr(params, *training_arrays(x, y, weights))

    def explain_coefficients(self) -> Coefficients:
        if self.is_classifier:
            reason = "a regression on class indicators has no model for its noise"
            return Coefficients(rescaled=True, why_no_stderr=reason, selected=True)
        return Coefficients(intercept_df=1, selected=True)

    def _naive_stderr(self, params: SubsetParams, x: Array, y: Array, weights: Array) -> dict[str, Any]:
        """Those of least squares on the chosen columns, as if they had been fixed beforehand. NaN for the others."""
        (_, d), size = x.shape, params.chosen.sum()
        columns, ones = Centred.of(x, y[:, None], weights).columns * params.chosen[None], jnp.ones(d, x.dtype)
        rounding = 2 * jnp.finfo(x.dtype).eps * jnp.abs(params.centre)
        root, live = orthonormaliser(columns, weights, Coordinates(ones, ones), rounding, n_padding=d - size)
        spare = weights.sum() - size - 1
        variance = mean_loss((self.apply(params, x) - y) ** 2, weights) * weights.sum() / spare
        variance = jnp.where((live.sum() == size) & (spare > 0), variance, jnp.nan)
        return {
            "coef_stderr": jnp.where(params.chosen, jnp.sqrt(variance * (root**2).sum(axis=1)), jnp.nan),
            "intercept_stderr": jnp.sqrt(variance * (1 / weights.sum() + ((params.centre @ root) ** 2).sum())),
        }
