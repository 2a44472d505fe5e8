"""Ridge on every fold from one pass over the data: a Gram matrix per block, and a factorisation per fold."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxsl.core.compiled import call_compiled
from jaxsl.core.cores import side_by_side
from jaxsl.core.precision import condition_limit
from jaxsl.core.trees import signature
from jaxsl.fitters.base import Fits, Fitter, Survey
from jaxsl.fitters.shared_frame import shares_a_frame
from jaxsl.fitters.table import fast_path
from jaxsl.models.columns import OnColumns
from jaxsl.models.linear.base import ROUNDING, LinearModel
from jaxsl.models.linear.bases import as_basis
from jaxsl.models.linear.linear_regression import LinearRegression
from jaxsl.solvers.ridge_batches import Solutions, solve_by_cholesky, solve_path
from jaxsl.solvers.scatter import Scatter, scatter_of
from jaxsl.sources.folds import UNUSED, Splits

_LIMIT = condition_limit(float)
_MOST_BLOCKS = 1024
_MOST_ENTRIES = 2**25
_WIDTH_STEP = 8


class _Penalties(eqx.Module):
    l2: Float[Any, " cells"]
    as_path: bool
    """One factorisation for all penalties, which needs columns of like size; or else one for each."""

    def __call__(self, gram: Array) -> Solutions:
        if self.as_path:
            return solve_path(gram[None], self.l2, jnp.trace(gram[:-1, :-1])[None])
        return _by_cholesky(gram[None], self.l2)


class _Subsets(eqx.Module):
    l2: float
    columns: Int[Any, "cells width"]
    """Padded with `UNUSED`, so that the steps of a forward selection share a few shapes."""

    def __call__(self, gram: Array) -> Solutions:
        p, (cells, width) = len(gram) - 1, self.columns.shape
        picked = jnp.pad(self.columns, ((0, 0), (0, 1)), constant_values=p)
        real = (picked[:, :, None] != UNUSED) & (picked[:, None] != UNUSED)
        grams = jnp.where(real, gram[picked[:, :, None], picked[:, None]], jnp.eye(width + 1)[None])
        found = _by_cholesky(grams, jnp.reshape(self.l2, 1))
        theta = jnp.zeros((cells, p)).at[jnp.arange(cells)[:, None], self.columns].add(found.theta[:, 0, 0])
        return found._replace(theta=theta)


def _by_cholesky(grams: Array, l2: Array) -> Solutions:
    p = grams.shape[-1] - 1
    return solve_by_cholesky(grams, jnp.eye(p, p + 1)[None], l2, jnp.ones((1, p)), jnp.zeros(()))


class _FromBlocks(Fitter):
    """Block `f` holds the rows of fold `f`. Any further blocks hold rows that are only trained on."""

    name = "ridge_fold_grams"

    blocks: Scatter
    layout: Int[Any, " blocks"]
    rows: tuple[Float[Any, "n p"], Int[Any, "folds most"]] | None
    """The columns and the held-out rows, if predictions are wanted. The errors need only the blocks."""
    intercept: bool
    standardize: bool
    solver: Callable[[Array], Solutions]
    """From the Gram matrix of `[columns | y]` to every cell's solution."""
    holds_inputs: bool = False
    """Whether the columns are the inputs themselves, and the first layout has every row."""

    def __call__(self, sets: Any) -> Fits:
        return jax.vmap(self.score)(sets.folds)

    def equivalent_rows(self) -> tuple[Any, Any, Any] | None:
        """Least squares sees only the first two moments, which these rows share with the data."""
        with np.errstate(all="ignore"):
            weight, mean, products = self.blocks.merged(1.0 * (self.layout == 0))
            spread, gram = np.sqrt(np.diagonal(products) / weight), _unit_diagonal(products)
        if not (self.holds_inputs and (np.abs(mean) < _LIMIT * spread).all() and _well_conditioned(gram[:-1, :-1])):
            return None
        values, vectors = np.linalg.eigh(gram)
        if 100 * _LIMIT * values[0] < values[-1]:  # the residuals would be lost in the rounding of y
            return None
        steps = np.sqrt(len(mean) * values)[:, None] * vectors.T * spread
        rows = np.vstack([mean + steps, mean - steps])
        return rows[:, :-1], rows[:, -1], np.full(len(rows), weight / len(rows))

    def score(self, fold: Array) -> Fits:
        # Subtracting the held-out block from a total would let one wild row there wipe out the rest.
        others = (self.layout == self.layout[fold]) & (jnp.arange(len(self.layout)) != fold)
        train, test = self.blocks.merged(others.astype(float)), jax.tree.map(lambda a: a[fold], self.blocks)
        centre = train.mean * self.intercept
        gram = train.about(centre)
        spread = jnp.sqrt(jnp.diagonal(gram) / train.weight)
        scale = (1 / jnp.where(spread > 0, spread, 1)).at[-1].set(1) if self.standardize else jnp.ones_like(spread)
        gram = gram * jnp.outer(scale, scale)
        theta, rss, condition = self.solver(gram)
        slope = theta.reshape(-1, len(gram) - 1) * scale[None, :-1]

        residual = jnp.pad(slope, ((0, 0), (0, 1)), constant_values=-1)
        squares = ((residual @ test.products) * residual).sum(axis=1) + test.weight * (
            residual @ (test.mean - centre)
        ) ** 2
        # The squares are a difference of terms of this size, and each mean carries the rounding of its own size.
        terms = (jnp.abs(residual) @ jnp.sqrt(jnp.diagonal(test.products))) ** 2
        level = jnp.abs(residual) @ jnp.abs(centre) / jnp.sqrt(jnp.minimum(squares / test.weight, spread[-1] ** 2))
        done = (condition.max() <= _LIMIT) & (terms <= 100 * _LIMIT * squares).all() & (level <= _LIMIT).all()
        # A constant column has a spread of exactly 0. One that varies only by rounding would pass for a real one.
        done &= ((spread == 0) | (spread > 2 * ROUNDING * jnp.finfo(float).eps * jnp.abs(centre)))[:-1].all()

        predictions = None
        if self.rows is not None:
            columns, held = self.rows
            predictions = slope @ (columns[held[fold]] - centre[None, :-1]).T + centre[-1]
        return Fits(
            predictions,
            rss.ravel() / train.weight,
            jnp.zeros(len(slope), int),
            done,
            {"test_error": squares / test.weight},
        )


def from_blocks(cells: Sequence[LinearModel], survey: Survey, splits: Splits) -> Fitter | None:
    """For cells that differ only in one number `l2`."""
    model, l2 = cells[0], np.array([cell.l2 for cell in cells], float)
    p = model.n_coefficients(survey.x.shape[1]) - model.intercept
    if len({signature(cell.basis) for cell in cells}) > 1 or p >= survey.n_train or not _suits(model, p, splits):
        return None
    columns = survey.x if model.basis is None else np.asarray(call_compiled(as_basis(model.basis), survey.x))
    blocks, layout = _measure(columns, survey, splits)
    with np.errstate(all="ignore"):
        whole = blocks.merged(1.0 * (layout == layout[-1]))
        gram = whole.about(whole.mean * model.intercept)[:-1, :-1]
        gram = (_unit_diagonal(gram) * whole.weight if model.standardize else gram) + l2.min() * np.eye(p)
        as_path = len(l2) > 2 and _well_conditioned(gram)
        if not as_path and not _well_conditioned(_unit_diagonal(gram)):
            return None
    held = (columns, splits.held) if survey.needs_predictions else None
    is_all = model.basis is None and np.array_equal(splits.owners[0] != UNUSED, survey.weights > 0)
    return _FromBlocks(blocks, layout, held, model.intercept, model.standardize, _Penalties(l2, as_path), is_all)


@fast_path(OnColumns, sweeps=("columns",))
def subset_fitters(cells: Sequence[OnColumns], survey: Survey) -> Iterator[Fitter]:
    """For one model without a basis, on subsets of the columns."""
    model, splits, subsets = cells[0].model, survey.splits, np.stack([cell.columns for cell in cells])
    if type(model) is not LinearRegression or model.solver is not None or model.basis is not None:
        return
    if splits is None or not shares_a_frame(model) or not _suits(model, survey.x.shape[1], splits):
        return
    padded = np.pad(subsets, ((0, 0), (0, -subsets.shape[1] % _WIDTH_STEP)), constant_values=UNUSED)
    held, solver = (survey.x, splits.held) if survey.needs_predictions else None, _Subsets(float(model.l2), padded)
    yield _FromBlocks(*_measure(survey.x, survey, splits), held, model.intercept, model.standardize, solver)


def _suits(model: LinearModel, p: int, splits: Splits) -> bool:
    count = len(splits.layout)
    small = count <= _MOST_BLOCKS and 0 < count * p * p <= _MOST_ENTRIES
    return small and not (model.intercept and model.penalize_intercept)


def _measure(columns: np.ndarray, survey: Survey, splits: Splits) -> tuple[Scatter, np.ndarray]:
    """The blocks, and the layout that each belongs to."""
    rows = [(line, held[held != UNUSED]) for line, held in zip(splits.layout, splits.held, strict=True)]
    rows += [(line, np.flatnonzero(rest)) for line, rest in enumerate(splits.owners == len(rows)) if rest.any()]
    quietly = np.errstate(all="ignore")(scatter_of)  # an overflow fails the condition checks
    scatters = side_by_side(lambda block: quietly(columns, survey.y, survey.weights, block[1]), rows)
    return Scatter(*map(np.stack, zip(*scatters, strict=True))), np.array([line for line, _ in rows], np.int32)


def _unit_diagonal(gram: np.ndarray) -> np.ndarray:
    spread = np.sqrt(np.diagonal(gram))
    spread = np.where(spread == 0, 1, spread)
    return gram / np.outer(spread, spread)


def _well_conditioned(gram: np.ndarray) -> bool:
    return bool(np.isfinite(gram).all() and 0 < 2 * np.trace(gram) <= _LIMIT * np.linalg.eigvalsh(gram)[0])
