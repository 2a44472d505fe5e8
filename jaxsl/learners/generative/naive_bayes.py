"""Naive Bayes on Gaussian and categorical columns together."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Num, PRNGKeyArray

from jaxsl.base.categories import Levels, TakesCategories, check_categories
from jaxsl.base.probabilities import check_priors, log_posterior
from jaxsl.base.status import Info, Status
from jaxsl.base.tags import Tags
from jaxsl.data.arrays import input_matrix, training_arrays
from jaxsl.data.checks import check_real, column_list, real
from jaxsl.data.schema import Schema
from jaxsl.learners.generative.categories import count, levels_of, locate, log_frequencies
from jaxsl.learners.generative.gaussian import POINT_MASS, ClassMoments, GaussianClassifier, GaussianParams
from jaxsl.runtime.pytrees import is_traced, replace
from jaxsl.solvers.normal import nonzero


def _levels(value: Any) -> Any:
    return None if value is None else tuple(tuple(map(float, levels)) for levels in value)


class NaiveBayes(GaussianClassifier, TakesCategories):
    """`P(k | x)` in proportion to `P(k)` times the product of each column's `p(x_j | k)`, Gaussian or categorical.

    A constant column is ignored. One that is constant within a class gets 1e-9 of its overall variance there.

    Args:
        priors: One per class, in sorted order. By default, the classes' shares of the weight.
        ddof: The divisor of a variance is `n_k - ddof`.
        categorical: Positions or names of columns whose numbers stand for categories. Columns of text, category or
            boolean type are categorical in any case.
        smoothing: Added to the count of every category in every class.
        levels: For the pure layer under `jit`, the numbers that each categorical column can hold.

    >>> import jaxsl as sl
    >>> fit = sl.fit(sl.NaiveBayes(categorical=[0]), [0, 0, 1, 1], ["no", "no", "yes", "yes"])
    >>> fit.predict_proba([1]).round(9).tolist()  # the counts 0 and 2, each plus 1
    [[0.25, 0.75]]
    """

    priors: Any = eqx.field(default=None, converter=real)
    ddof: float = eqx.field(default=0, converter=real)
    categorical: tuple[Any, ...] = eqx.field(default=(), converter=column_list, static=True)
    smoothing: float = eqx.field(default=1.0, converter=real)
    levels: Any = eqx.field(default=None, converter=_levels, static=True, kw_only=True, repr=False)

    def __check_init__(self) -> None:
        check_priors(self.priors, self.n_classes)
        check_real("ddof", self.ddof, low=0)
        check_real("smoothing", self.smoothing, low=0)
        if self.levels is not None and len(self.levels) != len(self.categorical):
            raise ValueError(f"levels must hold one list for each of the {len(self.categorical)} categorical columns.")

    def categorical_columns(self, schema: Schema) -> tuple[int, ...]:
        columns = tuple(schema.position(column, "categorical") for column in self.categorical)
        if len(set(columns)) < len(columns):
            raise ValueError(f"categorical lists a column twice: {list(self.categorical)}.")
        return columns + tuple(column for column in schema.categorical() if column not in columns)

    def bind(self, schema: Schema, x: np.ndarray, n_classes: int | None, dtype: str) -> Self:
        columns = self.categorical_columns(schema)
        given = self.levels or ()
        levels = [*given, *(levels_of(schema, x, column) for column in columns[len(given) :])]
        model = replace(super().bind(schema, x, n_classes, dtype), categorical=columns, levels=levels)
        check_categories(model, x, "X", schema)
        return model

    def __jaxsl_tags__(self) -> Tags:
        tags = super().__jaxsl_tags__()
        return tags.but(reads_column_types=True)

    def names_columns(self) -> bool:
        return bool(self.categorical)

    def levels_by_column(self) -> Levels:
        return dict(zip(self.categorical, self.levels or (), strict=True))

    def fixed_priors(self, n_classes: int) -> Any:
        return self.priors

    def _split(self, d: int) -> tuple[list[int], tuple[int, ...]]:
        """The positions of the Gaussian columns, and of the categorical ones."""
        categorical = self.categorical_columns(Schema(None, (None,) * d))
        return [column for column in range(d) if column not in categorical], categorical

    def gaussian_columns(self, x: Float[Array, "n d"]) -> Array:
        return x[:, np.array(self._split(x.shape[1])[0], dtype=int)] if self.categorical else x

    def estimate_spread(self, moments: ClassMoments) -> tuple[Array, Array]:
        (squares, overall), counts = moments.squares(), moments.counts
        divisors = counts - jnp.asarray(self.ddof, counts.dtype)
        variances = jnp.where(squares > 0, squares / nonzero(divisors)[:, None], POINT_MASS * overall[None])
        singular = ((counts > 0) & (divisors <= 0)).any() & (overall > 0).any()
        return jnp.where(variances > 0, jax.lax.rsqrt(nonzero(variances)), 0), singular

    def train(
        self, key: PRNGKeyArray, x: Num[Array, "n *d"], y: Array, weights: Float[Array, " n"] | None = None
    ) -> tuple[GaussianParams, Info]:
        levels = self._known_levels(x)
        x, y, weights = training_arrays(x, y, weights)
        params, info = super().train(key, x, y, weights)
        tables, status = [], info.status
        for column, values in zip(self._split(x.shape[1])[1], levels, strict=True):
            position, known = locate(x[:, column], values)
            counts = count([y.astype(jnp.int32), position], known, weights, (len(params.logits), len(values)))
            tables.append(log_frequencies(counts, self.smoothing).astype(params.means.dtype))
            status = Status.DIVERGED.where(jnp.isnan(counts).any(), status)
        levels = tuple(jnp.asarray(values, x.dtype) for values in levels)
        return params._replace(tables=tuple(tables), levels=levels), Info(status)

    def _known_levels(self, x: Any) -> Any:
        if self.levels is not None or not self.categorical:
            return self.levels or ()
        if is_traced(x):
            raise ValueError("Under jit or vmap, give the values of each categorical column: NaiveBayes(levels=...).")
        x = np.asarray(x).reshape(len(x), -1)
        return [np.unique(x[:, column]) for column in self._split(x.shape[1])[1]]

    def _log_tables(self, params: GaussianParams, x: Array) -> list[Float[Array, "n K"]]:
        x, factors = input_matrix(x), []
        for column, table, levels in zip(self._split(x.shape[1])[1], params.tables, params.levels, strict=True):
            position, known = locate(x[:, column], levels)
            factors.append(jnp.where(known[:, None], jax.nn.log_softmax(table).T[position], jnp.nan))
        return factors

    def log_densities(self, params: GaussianParams, x: Float[Array, "n d"]) -> Float[Array, "n K"]:
        return self._log_normal(params, x) + sum(self._log_tables(params, x))

    def apply(self, params: GaussianParams, x: Num[Array, "n *d"]) -> Float[Array, "n K"]:
        return log_posterior(self._log_normal(params, x) + self.log_priors(params)[None], self._log_tables(params, x))

    def draw(self, params: GaussianParams, key: PRNGKeyArray, y: Int[Array, " n"]) -> Float[Array, "n d"]:
        gaussian, categorical = self._split(len(params.centre) + len(params.tables))
        keys = jax.random.split(key, 1 + len(categorical))
        columns = [super().draw(params, keys[0], y)] + [
            levels[jax.random.categorical(key, table[y])][:, None]
            for key, table, levels in zip(keys[1:], params.tables, params.levels, strict=True)
        ]
        return jnp.concatenate(columns, axis=1)[:, np.argsort([*gaussian, *categorical])]
