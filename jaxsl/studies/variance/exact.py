"""The bias and variance of a model that is linear in `y`, on a fixed design, with no simulation."""

import inspect
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsl.base import traits
from jaxsl.base.basis import as_basis
from jaxsl.base.model import Model
from jaxsl.files.identity import libraries
from jaxsl.learners.compose.pipeline import last_model
from jaxsl.learners.kernel.model import KernelRidge
from jaxsl.learners.linear.least_squares import LinearRegression
from jaxsl.learners.neighbors.model import NearestNeighbors
from jaxsl.plan.cells import Cell
from jaxsl.plan.grid import least
from jaxsl.plan.linearity import check_linear
from jaxsl.plan.planner import Plan
from jaxsl.plan.provenance import provenance_of
from jaxsl.plan.sampling import explain_tracing
from jaxsl.report.curves import GridPlot
from jaxsl.report.table import numbers, strict_json
from jaxsl.runtime.compiled import call_compiled
from jaxsl.runtime.precision import full_precision, refuse_tracers
from jaxsl.runtime.pytrees import replace
from jaxsl.runtime.users_code import users_code
from jaxsl.sources.simulated import Simulated
from jaxsl.studies.result import Columns, GridResult, heading, pad_and_stack
from jaxsl.studies.variance.terms import Terms


class ExactStudy(GridResult):
    """What `exact_bias_variance` returns: the terms, `pointwise` and `best` of a `Study`, with no Monte Carlo error.

    `error = bias2 + variance + noise` for each cell of the grid, and every `stderr.<name>` is 0.
    """

    _IN_JSON = *Terms._fields, "stderr"

    def __init__(self, plan: Plan, pointwise: Terms) -> None:
        self._axes = list(plan.grid.axes)  # nothing was run, so there is no record to give the base class
        self._texts = provenance_of(plan.grid.given)
        self.pointwise = pointwise._replace(train_error=None)  # that one is by training row, not by test point
        means = Terms(*(np.asarray(np.nanmean(term, axis=-1)) for term in pointwise))
        self.bias2, self.variance, self.noise, self.bias2_plus_noise, self.error, self.train_error = means
        self.stderr = Terms(*(np.zeros(self.shape) for _ in means))
        self.unreliable = self._mask([])
        self._chosen = {"best": least(self.error, self.unreliable, self._axes)}
        self.best = self._settings(self._chosen["best"])

    @property
    def fitted_by(self) -> dict[str, int]:
        """Empty, since no training set was drawn."""
        return {}

    @property
    def provenance(self) -> dict[str, Any]:
        """The `model`, `source` and `grid` that this was computed from, and the libraries' `versions`."""
        return self._texts | {"grid": strict_json(self._labels()), "seed": None, "versions": libraries()}

    def save(self, path: Any) -> None:
        """Always an error: a file holds replicates, and an exact study has none."""
        raise ValueError("An exact study has no replicates to keep. Compute it again, or save its to_frame().")

    def _title(self) -> str:
        return "Exact bias and variance under squared loss"

    def _columns(self) -> Columns:
        names = [name for name in Terms._fields if name != "bias2_plus_noise"]
        return self._with_keys({heading(name): numbers(getattr(self, name)) for name in names})

    def _wide_frame(self) -> Any:
        return self._frame({name: getattr(self, name) for name in Terms._fields})

    def _plotted_terms(self) -> list[str]:
        return ["error", "bias2", "variance", "noise", "train_error"]

    def _adjust_plot(self, plot: GridPlot) -> GridPlot:
        return plot._replace(quantity="squared loss", best=self._mask([]))


def exact_bias_variance(model: Any, source: Any, *, grid: Mapping[str, Any] | None = None) -> ExactStudy:
    """What `bias_variance` converges to, on a `Simulated` source with a fixed design.

    The model is a `LinearRegression` without `l1`, a `KernelRidge`, `NearestNeighbors` for regression,
    or a `Pipeline` that ends in one.

    Predictions are `H @ y` for a fixed `H`, so their mean is `H @ truth` and their variance `H^2 @ noise_sd^2`.
    That holds for any independent errors of mean 0 and variance 1.

    >>> import jaxsl as sl
    >>> line = sl.Simulated(lambda x: x[:, 0], inputs=[0.0, 1.0, 2.0, 3.0], noise_sd=1.0)
    >>> sl.exact_bias_variance(sl.LinearRegression(), line).variance.round(12).item()  # 2 coefficients over 4 rows
    0.5
    """
    refuse_tracers(model, source, grid)
    with full_precision(), explain_tracing():
        plan = Plan(model, source, grid, "squared", "float64", 0)
        terms = [list(map(_exact, cells)) for cells in plan.cells]
    index = plan.grid.source_index, plan.model_index
    by_source = [jax.tree.map(lambda *cells: np.stack(cells), *cells) for cells in terms]
    return ExactStudy(plan, jax.tree.map(lambda *parts: pad_and_stack(parts)[index], *by_source))


def _exact(cell: Cell) -> Terms:
    model, source = last_model(cell.model), cell.source
    parent = next((cls for cls in (LinearRegression, KernelRidge, NearestNeighbors) if isinstance(model, cls)), None)
    is_linear = isinstance(model, LinearRegression)
    if (
        parent is None
        or traits.why_not_linear_in_y(cell.model)
        or (is_linear and (model.solver is not None or model.is_lasso or as_basis(model.basis).varies_by_fit))
    ):
        raise ValueError(
            "model must be linear in y: a LinearRegression with a fixed basis, solver=None and no l1; a KernelRidge; "
            "or NearestNeighbors. Use bias_variance for others."
        )
    if not isinstance(source, Simulated) or callable(source.inputs):
        raise ValueError(
            "source must be Simulated with an array as inputs, a fixed design. Use bias_variance for others."
        )
    public = [name for name, _ in inspect.getmembers(parent, inspect.isfunction) if name[0] != "_"]
    for thing, cls, methods in (model, parent, public), (source, Simulated, ["sample"]):
        if changed := [name for name in methods if getattr(type(thing), name) is not getattr(cls, name)]:
            raise ValueError(
                f"{type(thing).__name__} defines {changed[0]}, so the formulas may not hold. Use bias_variance."
            )
    if users_code(getattr(cell.model, "steps", ())):
        check_linear(cell.model, cell.survey)
    return jax.device_get(
        call_compiled(_terms if is_linear and model is cell.model else _smoother_terms, cell.model, source)
    )


def _smoother_terms(model: Model, source: Simulated) -> Terms:
    """Column `j` of `H` holds the predictions of the fit to a `y` that is 1 in row `j`, and 0 elsewhere."""
    key = jax.random.key(0)
    test, train = source.test_set(key), replace(source, x_test=None).test_set(key)
    noise, train_noise, n = jnp.asarray(test.noise), jnp.asarray(train.noise), len(train.x)
    points, targets = (jnp.concatenate([getattr(part, name) for part in (train, test)]) for name in ("x", "target"))
    hat = jax.vmap(lambda y: model.apply(model.train(key, train.x, y)[0], points), out_axes=1)(jnp.eye(n))
    bias2, variance = (hat @ train.target - targets) ** 2, hat**2 @ train_noise
    train_error = bias2[:n] + variance[:n] + train_noise * (1 - 2 * jnp.diagonal(hat))
    return Terms(bias2[n:], variance[n:], noise, bias2[n:] + noise, bias2[n:] + variance[n:] + noise, train_error)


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
