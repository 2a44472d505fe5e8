"""Ridge on every fold from one pass over the data.

The rows fall into blocks, one for each fold, and each block is summarised by its mean and centred Gram matrix of
`[X | y]`. A fold's training Gram matrix `G` is the merge of the other blocks, and `(G_xx + l2 I) theta = G_xy`. With
`r = [theta, -1]`, its squared error is `r' S r`, where `S` is the held-out block's Gram matrix about the training mean.

It applies to cells that differ only in `l2`, or only in the columns that they use, if there are fewer columns than
rows and the intercept is not penalised. It declines a fold that is ill-conditioned, or whose error would be lost in
the rounding of `S`.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxsl.base.basis import as_basis
from jaxsl.base.columns import OnColumns
from jaxsl.base.fitter import Fits, Fitter, Survey, fast_path
from jaxsl.base.training_sets import UNUSED, Splits
from jaxsl.data.arrays import ROUNDING
from jaxsl.learners.linear.fitters.shared_frame import shares_a_frame
from jaxsl.learners.linear.least_squares import LinearRegression
from jaxsl.learners.linear.model import LinearModel
from jaxsl.runtime import devices
from jaxsl.runtime.compiled import call_compiled
from jaxsl.runtime.cores import side_by_side
from jaxsl.runtime.precision import condition_limit
from jaxsl.runtime.pytrees import grouped, signature
from jaxsl.solvers.gram import Scatter, scatter_of, scatters_on_device
from jaxsl.solvers.ridge_batches import Solutions, solve_by_cholesky, solve_path

_MAX_CONDITION = condition_limit(float)
_MOST_BLOCKS = 1024
_MOST_ENTRIES = 2**25
_WIDTH_STEP = 8  # subsets are padded to a multiple of this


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


class RidgeFoldGrams(Fitter):
    name = "ridge_fold_grams"

    blocks: Scatter
    """Block `f` holds the rows of fold `f`. Any further blocks hold rows that are only trained on."""
    layout: Int[Any, " blocks"]
    """Which partition of the rows each block belongs to. Repeated folds have several."""
    held_out: tuple[Float[Any, "n p"], Int[Any, "folds most"]] | None
    """The columns and the held-out rows, if predictions are wanted. The errors need only the blocks."""
    intercept: bool
    standardize: bool
    solve: Callable[[Array], Solutions]
    """From the Gram matrix of `[columns | y]` to every cell's solution."""
    holds_inputs: bool = False
    """Whether the columns are the inputs themselves, and the first layout has every row."""

    def __call__(self, sets: Any) -> Fits:
        return jax.vmap(self._fit_fold)(sets.folds)

    def equivalent_rows(self) -> tuple[Any, Any, Any] | None:
        """Least squares sees only the mean and covariance. Two rows on each principal axis have the data's."""
        with np.errstate(all="ignore"):
            weight, mean, products = self.blocks.merged(1.0 * (self.layout == 0))
            spread, gram = np.sqrt(np.diagonal(products) / weight), _unit_diagonal(products)
        if not (
            self.holds_inputs and (np.abs(mean) < _MAX_CONDITION * spread).all() and _well_conditioned(gram[:-1, :-1])
        ):
            return None
        values, vectors = np.linalg.eigh(gram)
        if 100 * _MAX_CONDITION * values[0] < values[-1]:  # the residuals would be lost in the rounding of y
            return None
        steps = np.sqrt(len(mean) * values)[:, None] * vectors.T * spread
        rows = np.vstack([mean + steps, mean - steps])
        return rows[:, :-1], rows[:, -1], np.full(len(rows), weight / len(rows))

    def _fit_fold(self, fold: Array) -> Fits:
        # Subtracting the held-out block from a total would let one wild row there wipe out the rest.
        others = (self.layout == self.layout[fold]) & (jnp.arange(len(self.layout)) != fold)
        train, test = self.blocks.merged(others.astype(float)), jax.tree.map(lambda a: a[fold], self.blocks)
        centre = train.mean * self.intercept
        gram = train.about(centre)
        spread = jnp.sqrt(jnp.diagonal(gram) / train.weight)
        scale = (1 / jnp.where(spread > 0, spread, 1)).at[-1].set(1) if self.standardize else jnp.ones_like(spread)
        gram = gram * jnp.outer(scale, scale)
        theta, rss, condition = self.solve(gram)
        slope = theta.reshape(-1, len(gram) - 1) * scale[None, :-1]

        r = jnp.pad(slope, ((0, 0), (0, 1)), constant_values=-1)
        squares = ((r @ test.products) * r).sum(axis=1) + test.weight * (r @ (test.mean - centre)) ** 2
        # Two things can cancel: the large terms whose difference is `squares`, and the means that were subtracted.
        terms = (jnp.abs(r) @ jnp.sqrt(jnp.diagonal(test.products))) ** 2
        means_over_error = jnp.abs(r) @ jnp.abs(centre) / jnp.sqrt(jnp.minimum(squares / test.weight, spread[-1] ** 2))
        accepted = condition.max() <= _MAX_CONDITION
        accepted &= (terms <= 100 * _MAX_CONDITION * squares).all() & (means_over_error <= _MAX_CONDITION).all()
        # A constant column has a spread of exactly 0. One that varies only by rounding would pass for a real one.
        accepted &= ((spread == 0) | (spread > 2 * ROUNDING * jnp.finfo(float).eps * jnp.abs(centre)))[:-1].all()

        predictions = None
        if self.held_out is not None:
            columns, held = self.held_out
            predictions = slope @ (columns[held[fold]] - centre[None, :-1]).T + centre[-1]
        train_error, status = rss.ravel() / train.weight, jnp.zeros(len(slope), int)
        return Fits(predictions, train_error, status, accepted, extras={"test_error": squares / test.weight})


def fold_grams_fitter(models: Sequence[LinearModel], survey: Survey, splits: Splits) -> Fitter | None:
    model, l2 = models[0], np.array([one.l2 for one in models], float)
    p = model.n_coefficients(survey.x.shape[1]) - model.intercept
    if len({signature(one.basis) for one in models}) > 1 or p >= survey.n_train or not _applies(model, p, splits):
        return None
    columns = survey.x if model.basis is None else np.asarray(call_compiled(as_basis(model.basis), survey.x))
    blocks, layout = _blocks(columns, survey, splits)
    with np.errstate(all="ignore"):
        whole = blocks.merged(1.0 * (layout == layout[-1]))
        gram = whole.about(whole.mean * model.intercept)[:-1, :-1]
        gram = (_unit_diagonal(gram) * whole.weight if model.standardize else gram) + l2.min() * np.eye(p)
        as_path = len(l2) > 2 and _well_conditioned(gram)
        if not as_path and not _well_conditioned(_unit_diagonal(gram)):
            return None
    return RidgeFoldGrams(
        blocks=blocks,
        layout=layout,
        held_out=(columns, splits.held) if survey.needs_predictions else None,
        intercept=model.intercept,
        standardize=model.standardize,
        solve=_Penalties(l2, as_path),
        holds_inputs=model.basis is None and np.array_equal(splits.owners[0] != UNUSED, survey.weights > 0),
    )


@fast_path(OnColumns, sweeps=("columns",))
def subset_fitters(models: Sequence[OnColumns], survey: Survey) -> Iterator[Fitter]:
    """For feature selection: one model without a basis, on subsets of the columns."""
    model, splits, subsets = models[0].model, survey.splits, np.stack([one.columns for one in models])
    if type(model) is not LinearRegression or model.solver is not None or model.basis is not None:
        return
    if splits is None or not survey.squares_errors:
        return
    if not shares_a_frame(model) or not _applies(model, survey.x.shape[1], splits):
        return
    padded = np.pad(subsets, ((0, 0), (0, -subsets.shape[1] % _WIDTH_STEP)), constant_values=UNUSED)
    blocks, layout = _blocks(survey.x, survey, splits)
    yield RidgeFoldGrams(
        blocks=blocks,
        layout=layout,
        held_out=(survey.x, splits.held) if survey.needs_predictions else None,
        intercept=model.intercept,
        standardize=model.standardize,
        solve=_Subsets(float(model.l2), padded),
    )


def _applies(model: LinearModel, p: int, splits: Splits) -> bool:
    count = len(splits.layout)
    small = count <= _MOST_BLOCKS and 0 < count * p * p <= _MOST_ENTRIES
    return small and not (model.intercept and model.penalize_intercept)


def _blocks(columns: np.ndarray, survey: Survey, splits: Splits) -> tuple[Scatter, np.ndarray]:
    """The blocks, and the layout that each belongs to."""
    rows = [(layout, held[held != UNUSED]) for layout, held in zip(splits.layout, splits.held, strict=True)]
    rows += [(layout, np.flatnonzero(rest)) for layout, rest in enumerate(splits.owners == len(rows)) if rest.any()]
    layouts, blocks = zip(*rows, strict=True)
    if devices.repays_copying(len(columns) * columns.shape[1] ** 2):
        scatters = _on_device(columns, survey, blocks)
    else:
        quietly = np.errstate(all="ignore")(scatter_of)  # an overflow fails the condition checks
        scatters = side_by_side(lambda block: quietly(columns, survey.y, survey.weights, block), blocks)
    return Scatter(*map(np.stack, zip(*scatters, strict=True))), np.array(layouts, np.int32)


def _on_device(columns: np.ndarray, survey: Survey, blocks: Sequence[np.ndarray]) -> list[Scatter]:
    """Blocks of about one length are padded to the longest of them, and share a program."""
    data, found = jax.device_put((columns, survey.y, survey.weights)), {}
    for indices in grouped((len(block) - 1).bit_length() for block in blocks):
        lengths = np.array([len(blocks[i]) for i in indices])
        rows = np.stack([np.resize(blocks[i], lengths.max()) for i in indices])
        present = np.arange(lengths.max()) < lengths[:, None]
        stacked = jax.device_get(call_compiled(scatters_on_device, *data, rows, present))
        found |= zip(indices, map(Scatter, *stacked), strict=True)
    return [found[i] for i in range(len(blocks))]


def _unit_diagonal(gram: np.ndarray) -> np.ndarray:
    spread = np.sqrt(np.diagonal(gram))
    spread = np.where(spread == 0, 1, spread)
    return gram / np.outer(spread, spread)


def _well_conditioned(gram: np.ndarray) -> bool:
    return bool(np.isfinite(gram).all() and 0 < 2 * np.trace(gram) <= _MAX_CONDITION * np.linalg.eigvalsh(gram)[0])
