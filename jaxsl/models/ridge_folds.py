"""Ridge on every fold from one pass over the data: a Gram matrix per block, and a factorisation per fold."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxsl.core.trees import call_compiled, signature
from jaxsl.models.base import Setting
from jaxsl.models.bases import as_basis
from jaxsl.models.held_out import UNUSED, FoldScorer, Scores, Splits
from jaxsl.models.linear import LinearModel
from jaxsl.solvers.ridge_batches import Solutions, solve_by_cholesky, solve_path
from jaxsl.solvers.scatter import Scatter, scatter_of

_LIMIT = np.finfo(float).eps.item() ** -0.4
_MOST_BLOCKS = 1024
_MOST_ENTRIES = 2**25


class _FromBlocks(FoldScorer):
    """Block `f` holds the rows of fold `f`. Any further blocks hold rows that are only trained on."""

    blocks: Scatter
    layout: Int[Any, " blocks"]
    l2: Float[Any, " cells"]
    rows: tuple[Float[Array, "n p"], Int[Array, "folds most"]] | None
    """The columns and the held-out rows, if predictions are wanted. The errors need only the blocks."""
    intercept: bool
    standardize: bool
    as_path: bool
    """One factorisation for all penalties, which needs columns of like size; or else one for each."""

    def __call__(self, keys: PRNGKeyArray, folds: Array) -> Scores:
        return jax.vmap(self.score)(folds)

    def solve(self, gram: Float[Array, "p+1 p+1"]) -> Solutions:
        if self.as_path:
            return solve_path(gram[None], self.l2, jnp.trace(gram[:-1, :-1])[None])
        p = len(gram) - 1
        return solve_by_cholesky(gram[None], jnp.eye(p, p + 1)[None], self.l2, jnp.ones((1, p)), jnp.zeros(()))

    def score(self, fold: Array) -> Scores:
        # Subtracting the held-out block from a total would let one wild row there wipe out the rest.
        others = (self.layout == self.layout[fold]) & (jnp.arange(len(self.layout)) != fold)
        train, test = self.blocks.merged(others.astype(float)), jax.tree.map(lambda a: a[fold], self.blocks)
        centre = train.mean * self.intercept
        gram = train.about(centre)
        spread = jnp.sqrt(jnp.diagonal(gram) / train.weight)
        scale = (1 / spread).at[-1].set(1) if self.standardize else jnp.ones_like(spread)
        gram = gram * jnp.outer(scale, scale)
        theta, rss, condition = self.solve(gram)
        slope = theta[0, :, 0] * scale[None, :-1]

        residual = jnp.pad(slope, ((0, 0), (0, 1)), constant_values=-1)
        squares = ((residual @ test.products) * residual).sum(axis=1) + test.weight * (
            residual @ (test.mean - centre)
        ) ** 2
        # The squares are a difference of terms of this size, and each mean carries the rounding of its own size.
        terms = (jnp.abs(residual) @ jnp.sqrt(jnp.diagonal(test.products))) ** 2
        level = jnp.abs(residual) @ jnp.abs(centre) / jnp.sqrt(jnp.minimum(squares / test.weight, spread[-1] ** 2))
        done = (condition[0] <= _LIMIT) & (terms <= 100 * _LIMIT * squares).all() & (level <= _LIMIT).all()

        predictions = None
        if self.rows is not None:
            columns, held = self.rows
            predictions = slope @ (columns[held[fold]] - centre[None, :-1]).T + centre[-1]
        return Scores(squares / test.weight, rss[0, :, 0] / train.weight, jnp.zeros(len(slope), int), predictions, done)


def from_blocks(cells: Sequence[LinearModel], setting: Setting, splits: Splits, predict: bool) -> FoldScorer | None:
    """For cells that differ only in one number `l2`."""
    model, count, l2 = cells[0], len(splits.layout), np.array([cell.l2 for cell in cells], float)
    if (model.intercept and model.penalize_intercept) or len({signature(cell.basis) for cell in cells}) > 1:
        return None
    p = model.n_coefficients(setting.x.shape[1]) - model.intercept
    if not 0 < p < setting.n_train or count > _MOST_BLOCKS or count * p * p > _MOST_ENTRIES:
        return None
    columns: Any = setting.x if model.basis is None else np.asarray(call_compiled(as_basis(model.basis), setting.x))
    rows = [(line, held[held != UNUSED]) for line, held in zip(splits.layout, splits.held, strict=True)]
    rows += [(line, np.flatnonzero(rest)) for line, rest in enumerate(splits.owners == count) if rest.any()]
    layout = np.array([line for line, _ in rows], np.int32)
    with np.errstate(all="ignore"):  # an overflow fails the condition checks
        scatters = [scatter_of(columns, setting.y, setting.weights, block) for _, block in rows]
        blocks = Scatter(*map(np.stack, zip(*scatters, strict=True)))
        whole = blocks.merged(1.0 * (layout == layout[-1]))
        gram = whole.about(whole.mean * model.intercept)[:-1, :-1]
        gram = _unit_diagonal(gram) * whole.weight if model.standardize else gram
        gram += l2.min() * np.eye(p)
        as_path = len(l2) > 2 and _well_conditioned(gram)
        if not as_path and not _well_conditioned(_unit_diagonal(gram)):
            return None
    held = (columns, splits.held) if predict else None
    return _FromBlocks(blocks, layout, l2, held, model.intercept, model.standardize, as_path)


def _unit_diagonal(gram: np.ndarray) -> np.ndarray:
    spread = np.sqrt(np.diagonal(gram))
    return gram / np.outer(spread, spread)


def _well_conditioned(gram: np.ndarray) -> bool:
    return bool(np.isfinite(gram).all() and 2 * np.trace(gram) <= _LIMIT * np.linalg.eigvalsh(gram)[0])
