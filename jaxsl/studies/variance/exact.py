"""The bias and variance of least squares and ridge on a fixed design, with no simulation."""

import inspect
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsl.core.compiled import call_compiled
from jaxsl.core.precision import full_precision, refuse_tracers
from jaxsl.core.trees import replace
from jaxsl.models.linear.bases import as_basis
from jaxsl.models.linear.linear_regression import LinearRegression
from jaxsl.report.table import Table, show
from jaxsl.sources.simulated import Simulated
from jaxsl.studies.shared.grid import least
from jaxsl.studies.shared.result import GridResult, pad_and_stack
from jaxsl.studies.shared.sampling import explain_tracing
from jaxsl.studies.variance.cell import Cell
from jaxsl.studies.variance.plan import Plan
from jaxsl.studies.variance.terms import HEADINGS, Terms

_LINEAR_METHODS = [name for name, _ in inspect.getmembers(LinearRegression, inspect.isfunction) if name[0] != "_"]


class ExactStudy(GridResult):
    """The terms, `pointwise` and `best` of a `Study`, with no Monte Carlo error."""

    def __init__(self, plan: Plan, pointwise: Terms) -> None:
        super().__init__(plan.grid.axes)
        self.pointwise = pointwise._replace(train_error=None)
        means = Terms(*(np.asarray(np.nanmean(term, axis=-1)) for term in pointwise))
        self.bias2, self.variance, self.noise, self.bias2_plus_noise, self.error, self.train_error = means
        self.best = self._choices(least(self.error, np.zeros(self.shape, dtype=bool), self._axes))

    @property
    def fitted_by(self) -> dict[str, int]:
        return {}

    def save(self, path: Any) -> None:
        raise ValueError("An exact study has no replicates to keep. Compute it again, or save its to_frame().")

    def to_frame(self) -> Any:
        """A pandas frame with one row per cell."""
        return self._frame({name: getattr(self, name) for name in Terms._fields})

    def table(self) -> Table:
        names = [name for name in Terms._fields if name != "bias2_plus_noise"]
        columns = {HEADINGS[name]: [show(float(value)) for value in getattr(self, name).flat] for name in names}
        return Table("Exact bias and variance under squared loss", self._with_cells(columns))


def exact_bias_variance(model: Any, source: Any, *, grid: Mapping[str, Any] | None = None) -> ExactStudy:
    """What `bias_variance` converges to, for `LinearRegression` on a `Simulated` source with a fixed design.

    Predictions are `H @ y` for a fixed `H`, so their mean is `H @ truth` and their variance `H^2 @ noise_sd^2`.
    That holds for any independent errors of mean 0 and variance 1.

    >>> import jaxsl as sl
    >>> line = sl.Simulated(lambda x: x[:, 0], inputs=[0.0, 1.0, 2.0, 3.0], noise_sd=1.0)
    >>> sl.exact_bias_variance(sl.LinearRegression(), line).variance.round(12).item()  # 2 coefficients over 4 rows
    0.5
    """
    refuse_tracers(model, source, grid)
    with full_precision(), explain_tracing():
        plan = Plan(model, source, grid, None, "float64", 0)
        terms = [list(map(_exact, cells)) for cells in plan.cells]
    index = plan.grid.source_index, plan.grid.model_index
    by_source = [jax.tree.map(lambda *cells: np.stack(cells), *cells) for cells in terms]
    return ExactStudy(plan, jax.tree.map(lambda *parts: pad_and_stack(parts)[index], *by_source))


def _exact(cell: Cell) -> Terms:
    model, source = cell.model, cell.source
    if not isinstance(model, LinearRegression) or model.solver is not None or as_basis(model.basis).is_random:
        raise ValueError(
            "model must be a LinearRegression with a fixed basis and solver=None. Use bias_variance for others."
        )
    if not isinstance(source, Simulated) or callable(source.inputs):
        raise ValueError(
            "source must be Simulated with an array as inputs, a fixed design. Use bias_variance for others."
        )
    for thing, parent, methods in (model, LinearRegression, _LINEAR_METHODS), (source, Simulated, ["sample"]):
        if changed := [name for name in methods if getattr(type(thing), name) is not getattr(parent, name)]:
            raise ValueError(
                f"{type(thing).__name__} defines {changed[0]}, so the formulas may not hold. Use bias_variance."
            )
    return jax.device_get(call_compiled(_terms, model, source))


def _terms(model: LinearRegression, source: Simulated) -> Terms:
    key = jax.random.key(0)
    test, train = source.test_set(key), replace(source, x_test=None).test_set(key)
    noise, train_noise = jnp.asarray(test.noise), jnp.asarray(train.noise)

    def fitted(y: Array) -> Any:
        return model.train(key, train.x, y)[0]

    # The fit is linear in y. Its k parameters carry all of that, so no matrix needs two axes over rows.
    params, pull = jax.vjp(lambda y: _flat(fitted(y)), train.target)
    to_params = jax.vmap(pull)(jnp.eye(len(params)))[0]
    frame = fitted(train.target).frame
    train_columns, test_columns = (
        jnp.pad(model.columns(frame, x), ((0, 0), (1, 0)), constant_values=1) for x in (train.x, test.x)
    )
    root = jnp.linalg.qr((to_params * jnp.sqrt(train_noise)[None]).T, mode="r")

    def bias2_and_variance(columns: Array, target: Array) -> tuple[Array, Array]:
        return (columns @ params - target) ** 2, ((columns @ root.T) ** 2).sum(axis=1)

    bias2, variance = bias2_and_variance(test_columns, test.target)
    leverage = (train_columns * to_params.T).sum(axis=1)
    train_error = sum(bias2_and_variance(train_columns, train.target)) + train_noise * (1 - 2 * leverage)
    return Terms(bias2, variance, noise, bias2 + noise, bias2 + variance + noise, train_error)


def _flat(params: Any) -> Array:
    return jnp.concatenate([jnp.zeros(1) if params.level is None else params.level[None], params.slope])
