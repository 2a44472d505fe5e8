"""Trained models of the joint distribution, which can also draw new data."""

from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxsl.data.checks import check_seed, check_whole
from jaxsl.data.schema import Schema
from jaxsl.engine.job import root_key
from jaxsl.learners.generative.belief_network import BeliefNetwork, Queries
from jaxsl.learners.generative.gaussian import GaussianClassifier, GaussianParams, ignored_columns
from jaxsl.learners.generative.inference import Network
from jaxsl.report.canvas import Destination
from jaxsl.runtime.compiled import call_compiled
from jaxsl.runtime.memory import check_room
from jaxsl.runtime.precision import floating, full_precision
from jaxsl.runtime.pytrees import cast
from jaxsl.sources.generative import ClassConditional
from jaxsl.studies.fits import pictures
from jaxsl.studies.fits.result import ClassifierFit


class FittedClasses(ClassConditional):
    """The problem whose truth is a fitted model."""

    _model: GaussianClassifier
    _params: GaussianParams
    _labels: tuple[Any, ...] = eqx.field(static=True)
    _schema: Schema = eqx.field(static=True)

    @property
    def classes(self) -> tuple[Any, ...]:
        return self._labels

    def schema(self, n_inputs: int) -> Schema:
        return self._schema

    def _arrays(self) -> GaussianParams:
        return jax.tree.map(floating, self._params)

    def class_priors(self) -> Array:
        return jnp.exp(self._model.log_priors(self._arrays()))

    def draw_inputs(self, key: PRNGKeyArray, y: Array) -> Array:
        return self._model.draw(self._arrays(), key, y)

    def posterior(self, x: Array) -> Array:
        return jnp.exp(self._model.apply(self._arrays(), x))

    def gaussians(self) -> tuple[Any, Any] | None:
        params = self._params
        if params.tables or (params.whitener.ndim == 2 and not params.whitener.all()):
            return None
        means, covariances = params.centre[None] + params.means, self._model.covariances(self._arrays())
        if params.whitener.ndim == 2:
            return means, covariances
        # Ignored columns say nothing more about the class, and would make the covariances singular.
        used = np.flatnonzero(~ignored_columns(params.whitener))
        return (means[:, used], covariances[:, used][:, :, used]) if len(used) else None


@dataclass(frozen=True, repr=False, eq=False)
class GaussianFit(ClassifierFit):
    """A fit of QDA, LDA, naive Bayes or the nearest mean. It also has `priors`, and `means` of its Gaussian columns."""

    model: GaussianClassifier

    @property
    def covariances(self) -> np.ndarray:
        """`(K, d, d)`, over the Gaussian columns. They are singular if the fit ignores a column."""
        with full_precision():
            return np.array(call_compiled(type(self.model).covariances, self.model, self.params))

    @property
    def tables(self) -> dict[Any, dict[Any, np.ndarray]]:
        """For naive Bayes, the probability of each category in each class, by column and then by category."""
        found = {}
        for column, table, levels in zip(getattr(self.model, "categorical", ()), *self.params[-2:], strict=True):
            name = column if self.schema.names is None else self.schema.names[column]
            found[name] = dict(zip(self.schema.levels[column] or levels.tolist(), np.exp(table).T, strict=True))
        return found

    def log_densities(self, X: Any) -> np.ndarray:
        return self._evaluate(_log_densities, X)

    def densities(self, X: Any) -> np.ndarray:
        """`(n, K)` class-conditional densities `p(x | k)`, of the columns that the fit does not ignore."""
        return np.exp(self.log_densities(X))

    def log_evidence(self, X: Any) -> np.ndarray:
        return np.logaddexp.reduce(self.discriminants(X), axis=1)

    def evidence(self, X: Any) -> np.ndarray:
        """The density `p(x)` of each row."""
        return np.exp(self.log_evidence(X))

    def posteriors(self, X: Any) -> np.ndarray:
        """`(n, K)` probabilities `P(k | x)`, as from `predict_proba`."""
        return self.predict_proba(X)

    def as_source(self, n_train: int, n_test: int = 1000, stratify: bool = False) -> FittedClasses:
        """A problem whose truth is this fit."""
        parts = self.model, cast(self.params, "float64"), self.labels or (), self.schema
        return FittedClasses(*parts, n_train=n_train, n_test=n_test, stratify=stratify)

    def sample(self, n: int, seed: int = 0) -> tuple[Any, np.ndarray]:
        """New cases `(X, y)`. `X` is a pandas frame if the training data had named columns."""
        n, seed = check_whole("n", n, low=1), check_seed(seed)
        check_room("The sample", n, self.schema.width, "Lower n.")
        with full_precision():
            x, y = map(np.array, call_compiled(FittedClasses.draw, self.as_source(1), root_key(seed), n))
        columns = [
            values if levels is None else np.array(levels, dtype=object)[values.astype(int)]
            for values, levels in zip(x.T, self.schema.levels, strict=True)
        ]
        if self.schema.names is None:
            return np.column_stack(columns), self.classes[y]
        import pandas as pd

        return pd.DataFrame(dict(zip(self.schema.names, columns, strict=True))), self.classes[y]

    def plot_densities(self, path: Destination = None, *, limits: Any = None, ax: Any = None) -> Any:
        """For one input, draw each class's density and the evidence, and return the matplotlib figure."""
        return pictures.densities(self, limits, path, ax)


def _log_densities(model: GaussianClassifier, dtype: str, params: GaussianParams, x: Array) -> Array:
    return model.log_densities(params, x)


@dataclass(frozen=True, repr=False, eq=False)
class NetworkFit(ClassifierFit, Queries):
    """A belief network with its tables, which answers any query as well as classifying."""

    model: BeliefNetwork

    def _network(self) -> Network:
        return self.model._network(self.params, self.labels)
