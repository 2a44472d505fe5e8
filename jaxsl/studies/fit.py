"""One fit to one data set."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxsl.core.checks import check_whole
from jaxsl.core.data import Schema, read_features, read_numbers, read_weights
from jaxsl.core.precision import check_dtype, full_precision, refuse_tracers
from jaxsl.core.trees import call_compiled
from jaxsl.engine.job import root_key
from jaxsl.models import adopt
from jaxsl.models.base import Model, mean_loss
from jaxsl.report.table import Table, Tabular, show
from jaxsl.solvers.status import Status
from jaxsl.sources.base import TrainingSet
from jaxsl.studies.losses import choose_loss
from jaxsl.studies.sampling import explain_tracing


class FitError(RuntimeError):
    """A fit that gave no usable parameters. `status` says why."""

    def __init__(self, status: Status) -> None:
        super().__init__(status)
        self.status = status

    def __str__(self) -> str:
        return f"The fit ended with status {self.status}. {self.status.advice}"


class FitWarning(UserWarning):
    """A fit that is usable, with a caveat."""


@dataclass(frozen=True, repr=False, eq=False)
class Fit(Tabular):
    """A trained model. What the model says of its parameters, such as `coef` and `intercept`, are attributes too."""

    model: Model
    params: Any
    status: Status
    steps: int
    """Steps of an iterative solver, or epochs of SGD."""
    history: np.ndarray | None
    """With the solver's `history=True`, the objective over the total weight, at the start and after each step."""
    train_error: float
    """The weighted mean squared error on the training rows."""
    total_weight: float
    schema: Schema
    dtype: str
    described: dict[str, Any]

    def __getattr__(self, name: str) -> Any:
        if name in (described := vars(self).get("described", {})):
            return described[name]
        raise AttributeError(f"This fit has no attribute {name!r}. Its model gives {list(described)}.")

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.described]

    @property
    def noise_sd(self) -> float:
        """The maximum-likelihood standard deviation of Gaussian noise: the root of `train_error`."""
        return math.sqrt(self.train_error)

    @property
    def log_likelihood(self) -> float:
        """The Gaussian log-likelihood of the training rows at `noise_sd`, without the penalty."""
        if self.train_error == 0:
            return math.inf
        return -self.total_weight / 2 * (math.log(2 * math.pi * self.train_error) + 1)

    def predict(self, X: Any) -> np.ndarray:
        """One prediction per row. A frame's columns are matched by name."""
        return self._output(X)

    def _output(self, X: Any) -> np.ndarray:
        x = read_features(X, like=self.schema)[0]
        with full_precision():
            return np.array(call_compiled(adopt.apply, self.model, self.dtype, self.params, x))

    def table(self) -> Table:
        facts = {"training error": self.train_error} | self.described
        text = [
            show(v) if np.ndim(v) == 0 else np.array2string(v, precision=4, threshold=8, max_line_width=999)
            for v in facts.values()
        ]
        notes = [] if self.status is Status.CONVERGED else [self.status.advice]
        return Table(
            f"{self.model.name} fit: {self.status}",
            {"": list(facts), "value": [" ".join(t.split()) for t in text]},
            notes,
        )


def fit(model: Any, X: Any, y: Any, weights: Any = None, *, seed: int = 0, dtype: str = "float64") -> Fit:
    """Train a model on lists, arrays or frames, matched by position.

    Raises `FitError` if the fit diverged or is singular, and warns of any other status but `converged`.

    Args:
        weights: One frequency per row: a weight of 2 counts as the row twice.
        seed: Seeds the starting values and the order of SGD.
        dtype: `"float32"` computes in single precision, after centring in double.

    >>> import jaxsl as sl
    >>> line = sl.fit(sl.LinearRegression(), [0, 1, 2], [1, 3, 5])
    >>> line.coef.round(9), round(line.intercept, 9), line.predict([10]).round(9)
    (array([2.]), 1.0, array([21.]))
    """
    refuse_tracers(model, seed)
    model, dtype, seed = adopt.as_model(model), check_dtype(dtype), check_whole("seed", seed, high=2**63 - 1)
    x, schema = read_features(X)
    data = TrainingSet(x, read_numbers(y, "y", len(x)), read_weights(weights, len(x)))
    with full_precision(), explain_tracing():
        result = fit_checked(model.bind(schema, x, None, dtype), root_key(seed), data, schema, dtype)
    if result.status in (Status.DIVERGED, Status.SINGULAR):
        raise FitError(result.status)
    if result.status is not Status.CONVERGED:
        warnings.warn(f"The fit ended with status {result.status}. {result.status.advice}", FitWarning, stacklevel=2)
    return result


def fit_checked(model: Model, key: PRNGKeyArray, data: TrainingSet, schema: Schema, dtype: str) -> Fit:
    """Train a bound model on checked arrays, whatever status comes of it."""
    params, info, error, described = jax.device_get(call_compiled(_train, model, dtype, key, *data))
    steps = int(info.steps)
    return Fit(
        model,
        params,
        Status.from_code(info.status),
        steps,
        None if info.history is None else info.history[: steps + 1],
        float(error),
        float(np.sum(data.weights)),
        schema,
        dtype,
        {name: value.item() if value.ndim == 0 else np.array(value) for name, value in described.items()},
    )


def _train(model: Model, dtype: str, key: PRNGKeyArray, x: Array, y: Array, weights: Array) -> tuple[Any, ...]:
    params, info = adopt.train(model, dtype, key, x, y, weights)
    output = adopt.apply(model, dtype, params, x)
    broken = (adopt.overflowed(output, model.is_classifier).reshape(len(x), -1).any(axis=1) & (weights > 0)).any()
    info = info._replace(status=Status.DIVERGED.where(broken, info.status), steps=jnp.asarray(info.steps))
    error = mean_loss(choose_loss(None, model.is_classifier)(output, y), weights)
    return params, info, error, model.describe(params, x, y, weights)
