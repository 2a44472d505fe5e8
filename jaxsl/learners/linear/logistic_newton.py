"""The exact fit of logistic regression to one training set.

Newton's method runs on orthonormal columns, which settle the conditioning and the rank beforehand. One row far from
the rest defeats that: it alone sets a column's scale, and what the other rows say is lost in rounding. If it lies on
its own class's side it adds nothing to the likelihood, so the remedy is to fit without it and then check its side.
Ordinary data need only the first fit, to all rows.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxsl.base.status import Info, Status
from jaxsl.learners.linear.model import LinearModel, LinearParams
from jaxsl.learners.linear.whitened import whitened
from jaxsl.runtime.pytrees import cast, replace
from jaxsl.solvers.likelihood import Likelihood, contrasts
from jaxsl.solvers.newton import differentiable_newton

_MOST_FITS = 8
_SAFE_MARGIN = 100  # a row whose own class wins by this much in log-odds has no effect on the fit


class _Fit(NamedTuple):
    params: LinearParams
    info: Info
    rank: Int[Array, ""]
    classes: Bool[Array, " K"]
    """The classes that it had rows of."""
    far: Bool[Array, " n"]
    """Rows that may have hidden what the others say."""
    safe: Bool[Array, " n"]
    """Rows, fitted or not, that lie so deep on their own side that they have no effect."""


_Fitter = Callable[[Bool[Array, " n"], Bool[Array, ""]], _Fit]
"""From the rows to keep, and whether separation is possible, to a fit."""


class _Training(NamedTuple):
    model: LinearModel
    key: PRNGKeyArray
    x: Float[Array, "n d"]
    labels: Bool[Array, "K n"]
    weights: Float[Array, " n"]

    @property
    def unpenalised(self) -> Bool[Array, ""]:
        return jnp.all(jnp.asarray(self.model.l2) == 0)

    def fit(self, kept: Bool[Array, " n"], can_separate: Array) -> _Fit:
        """Minimise the objective with only the `kept` rows in the likelihood."""
        model, weights = self.model, jnp.where(kept, self.weights, 0)
        frame = replace(model, standardize=False).frame(self.key, self.x, weights)
        if model.standardize:  # the penalty is that of the whole training set
            frame = frame._replace(spread=model.spread(self.key, frame.state, self.x, self.weights))
        design, root, strength, mix, live = columns = whitened(model, frame, self.x, weights)
        problem = cast(Likelihood(design, self.labels, weights, root, strength), model.dtype or self.x.dtype)
        theta, info = differentiable_newton(problem, can_separate)
        far = problem.far_rows(theta) & ~(can_separate & problem.all_correct(theta))

        theta = (mix @ theta.T).astype(theta.dtype)
        theta = theta @ contrasts(len(self.labels)).astype(theta.dtype) if model.score_shape else theta[:, 0]
        params = LinearParams(theta[1:], theta[0], frame) if model.intercept else LinearParams(theta, None, frame)
        status = Status.RANK_DEFICIENT.where(self.unpenalised & columns.lacks_rank(model), info.status)
        safe = self.safely_correct(params, problem.present)
        return _Fit(params, info._replace(status=status), rank=live.sum(), classes=problem.present, far=far, safe=safe)

    def safely_correct(self, params: LinearParams, present: Bool[Array, " K"]) -> Bool[Array, " n"]:
        scores = self.model.scores(params, self.x).T
        scores = scores if scores.ndim == 2 else jnp.stack([jnp.zeros_like(scores), scores])
        own = jnp.where(self.labels, scores, 0).sum(axis=0)
        return (self.labels | ~present[:, None] | (own[None] - scores > _SAFE_MARGIN)).all(axis=0)


class _Search(NamedTuple):
    best: _Fit
    """The last fit that holds for all rows."""
    best_rows: Bool[Array, " n"]
    kept: Bool[Array, " n"]
    """The rows of the next fit."""
    tried: Bool[Array, " n"]
    """Rows that have been set aside. None is set aside twice, so the search cannot go in circles."""
    can_separate: Bool[Array, ""]
    fits: Int[Array, ""]
    again: Bool[Array, ""]


def _search(fit_rows: _Fitter, everything: Bool[Array, " n"], unpenalised: Bool[Array, ""]) -> _Search:
    """Fit, set aside the far rows, and bring back those that turn out to matter, until nothing changes."""

    def step(state: _Search) -> _Search:
        fit = fit_rows(state.kept, state.can_separate)
        # If the other rows lack a class or a direction, the rows set aside were not merely far.
        same_rank = ~unpenalised | (fit.rank >= state.best.rank)
        comparable = same_rank & (fit.classes == state.best.classes).all()
        comparable = state.kept.all() | (comparable & (fit.info.status != Status.DIVERGED.code))
        returning = ~state.kept & ~fit.safe
        holds = comparable & ~returning.any()
        leaving = fit.far & ~state.tried & holds
        best, best_rows = jax.tree.map(
            lambda new, old: jnp.where(holds, new, old), (fit, state.kept), (state.best, state.best_rows)
        )
        # Where some of the rows overlap in every direction, more rows cannot separate the classes.
        ended_well = (fit.info.status == Status.CONVERGED.code) | (fit.info.status == Status.RANK_DEFICIENT.code)
        overlap = comparable & ended_well & ~state.kept.all()
        return _Search(
            best=best,
            best_rows=best_rows,
            kept=(state.kept | returning) & ~leaving,
            tried=state.tried | leaving,
            can_separate=state.can_separate & ~overlap,
            fits=state.fits + 1,
            again=comparable & (returning | leaving).any(),
        )

    shapes = jax.eval_shape(lambda: fit_rows(everything, unpenalised))
    start = _Search(
        best=jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes),
        best_rows=everything,
        kept=everything,
        tried=~everything,
        can_separate=unpenalised,
        fits=jnp.int32(0),
        again=jnp.array(True),
    )
    return jax.lax.while_loop(lambda state: state.again & (state.fits < _MOST_FITS), step, start)


@eqx.filter_custom_jvp
def _best_fit(fit_rows: _Fitter, everything: Array, unpenalised: Array) -> tuple[LinearParams, Info]:
    return _search(fit_rows, everything, unpenalised).best[:2]


@_best_fit.def_jvp
def _best_fit_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    """A loop of unknown length has no reverse derivative. The rows set aside have no effect, so one fit gives it."""
    found = _search(*primals)
    return eqx.filter_jvp(lambda fit_rows: fit_rows(found.best_rows, found.can_separate)[:2], primals[:1], tangents[:1])


def fit_by_newton(
    model: LinearModel,
    key: PRNGKeyArray,
    x: Float[Array, "n d"],
    labels: Bool[Array, "K n"],
    weights: Float[Array, " n"],
) -> tuple[LinearParams, Info]:
    """The parameters that minimise the model's objective, and how the fit ended. `key` is for the basis."""
    training = _Training(model, key, x, labels, weights)
    arguments = jnp.ones(len(x), dtype=bool), training.unpenalised
    # A custom derivative sees only explicit arguments, and a user's basis may read values that are being traced.
    fit_rows = eqx.filter_closure_convert(lambda kept, can_separate: training.fit(kept, can_separate), *arguments)
    return _best_fit(fit_rows, *arguments)
