"""A model that picks its own hyperparameters by cross-validation."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from jaxsl.core.checks import check_choice, check_whole, whole
from jaxsl.core.data import Schema
from jaxsl.core.trees import join, replace, split
from jaxsl.models import adopt
from jaxsl.models.base import Model, input_matrix, training_arrays
from jaxsl.solvers.status import Info, Status
from jaxsl.sources.base import TrainingSet
from jaxsl.studies.selection.inner_folds import draw_folds, fit_folds
from jaxsl.studies.shared.cells import Cells, alike
from jaxsl.studies.shared.grid import Grid
from jaxsl.studies.shared.losses import choose_loss


class TunedParams(NamedTuple):
    choice: Int[Array, ""]
    """The chosen cell's place in the flattened grid."""
    errors: Float[Array, "*grid"]
    fits: list[PyTree]
    """For each block of cells with like parameters, those of the chosen cell, or else of its first."""


class _Block(NamedTuple):
    """Models that one `vmap` covers. Only the leaves that vary are stacked, so that the rest of the work is shared."""

    positions: tuple[int, ...]
    varies: tuple[bool, ...]


class Tuned(Model):
    """Cross-validates a grid on its training set, and fits the cell of least error to all of it.

    In `cross_validate` it is nested cross-validation, and in `bias_variance` it shows the variance that tuning adds.
    Its `Fit` has `best`, `cv_errors`, and what the chosen model gives, such as `coef`.

    Args:
        model: A model, or a dict of models by name. One with a `train` of its own must declare `heeds_weights`.
        grid: Maps fields of the model, its basis or its solver to their values.
        folds: The number of random folds. They are stratified for a classifier.
        loss: The name of the loss to choose by, as in `cross_validate`.
        keep_copies: Keep rows with equal `x` and `y` in one fold. A bootstrap's copies would otherwise be scored
            by fits that have seen them. Turn it off for discrete data, where separate cases often coincide.
    """

    _models: tuple[Model, ...]
    _axes: tuple[tuple[str, list[Any]], ...]
    _model_of: tuple[int, ...] = eqx.field(static=True)
    _blocks: tuple[_Block, ...] = eqx.field(static=True)
    folds: int = eqx.field(converter=whole)
    scoring: str | None
    keep_copies: bool
    dtype: str | None = eqx.field(static=True, repr=False)

    narrows_inputs: ClassVar[bool] = True

    def __init__(
        self,
        model: Any,
        grid: Mapping[str, Any] | None = None,
        folds: int = 5,
        loss: str | None = None,
        keep_copies: bool = True,
    ) -> None:
        cells = Grid(model, None, grid)
        if not cells.axes:
            raise ValueError("Tuned needs something to choose among: give a grid, or a dict of models.")
        self._models = tuple(map(adopt.as_model, cells.models))
        self._axes = tuple((axis.name, axis.values) for axis in cells.axes)
        self._model_of, self._blocks = tuple(cells.model_index.ravel().tolist()), _blocks_of(self._models)
        self.folds, self.scoring, self.keep_copies, self.dtype = folds, loss, keep_copies, None

    def __check_init__(self) -> None:
        check_whole("folds", self.folds, low=2)
        check_choice("keep_copies", self.keep_copies, (False, True))
        choose_loss(self.scoring, adopt.classifies(self._models))

    def __repr__(self) -> str:
        return f"{self.name} over {' and '.join(name for name, _ in self._axes)}, {self.folds} folds"

    @property
    def name(self) -> str:
        return f"Tuned({', '.join(dict.fromkeys(model.name for model in self._models))})"

    @property
    def is_classifier(self) -> bool:
        return self._models[0].is_classifier

    @property
    def n_classes(self) -> int | None:
        return getattr(self._models[0], "n_classes", None)

    @property
    def heeds_weights(self) -> bool:
        return all(model.heeds_weights for model in self._models)

    def with_classes(self, n_classes: int | None) -> Self:
        return replace(self, _models=tuple(model.with_classes(n_classes) for model in self._models))

    def categorical_columns(self, schema: Schema) -> tuple[int, ...]:
        return self._models[0].categorical_columns(schema)

    def levels_by_column(self) -> dict[int, tuple[float, ...]]:
        return {column: levels for model in self._models for column, levels in model.levels_by_column().items()}

    def check_labels(self, labels: tuple[Any, ...] | None) -> None:
        for model in self._models:
            model.check_labels(labels)

    def bind(self, schema: Schema, x: np.ndarray, n_classes: int | None, dtype: str) -> Self:
        models = tuple(model.bind(schema, x, n_classes, dtype) for model in self._models)
        return replace(self, _models=models, _blocks=_blocks_of(models), dtype=dtype)

    def train(self, key: PRNGKeyArray, x: Array, y: Array, weights: Array | None = None) -> tuple[TunedParams, Info]:
        data, (fold_key, key) = TrainingSet(*training_arrays(x, y, weights)), jax.random.split(key)
        if self.is_classifier and self.n_classes is None:
            raise ValueError("In the pure layer, give the tuned model the number of classes: n_classes=....")
        loss, dtype = choose_loss(self.scoring, self.is_classifier), self.dtype or data.x.dtype.name
        numbers = draw_folds(fold_key, data, self.folds, self.is_classifier, self.keep_copies)

        def fit(block: _Block, held: Array, place: Array) -> tuple[Array, PyTree, Info]:
            error, params, info = fit_folds(self._cell(block, place), dtype, loss, key, data, ~held, held)
            return error, jax.tree.map(lambda stack: stack[-1], params), info

        found = []
        for block in self._blocks:
            # One more fold, which holds nothing out, is the fit to all rows: the trainer is then compiled once.
            held = numbers[None] == jnp.arange(self.folds + 1)[:, None]
            found.append(jax.vmap(functools.partial(fit, block, held))(jnp.arange(len(block.positions))))
            # No error is negative. This makes blocks wait for each other, as LAPACK calls side by side can deadlock.
            numbers = numbers + (found[-1][0] < 0).any()

        order = np.argsort(np.concatenate([block.positions for block in self._blocks]))[list(self._model_of)]
        parts = [(errors, info) for errors, _, info in found]
        errors, (status, steps, _) = jax.tree.map(lambda *stacks: jnp.concatenate(stacks)[order], *parts)
        errors = jnp.where(status[:, -1] >= Status.SINGULAR.code, jnp.nan, errors)
        choice = jnp.argmin(jnp.where(jnp.isnan(errors), jnp.inf, jnp.minimum(errors, jnp.finfo(errors.dtype).max)))
        fits = [
            jax.tree.map(functools.partial(jnp.take, indices=self._place(block, choice), axis=0), params)
            for block, (_, params, _) in zip(self._blocks, found, strict=True)
        ]
        # With no finite error, nothing was really chosen: report what went wrong in the folds.
        status = jnp.where(jnp.isfinite(errors[choice]), status[choice, -1], status[choice].max())
        errors = errors.reshape([len(values) for _, values in self._axes])
        return TunedParams(choice, errors, fits), Info(status, steps[choice, -1])

    def apply(self, params: TunedParams, x: Array) -> Array:
        x = input_matrix(x)
        dtype = self.dtype or x.dtype.name

        def output(block: _Block, fit: PyTree) -> Array:
            return adopt.apply(self._cell(block, self._place(block, params.choice)), dtype, fit, x).astype(x.dtype)

        branches = [functools.partial(output, *pair) for pair in zip(self._blocks, params.fits, strict=True)]
        return jax.lax.switch(jnp.asarray(self._block_of())[params.choice], branches)

    def settled(self, params: TunedParams) -> tuple[Model, PyTree, dict[str, Any]]:
        choice = int(params.choice)
        index = np.unravel_index(choice, params.errors.shape)
        best = {name: values[i] for (name, values), i in zip(self._axes, index, strict=True)}
        facts = {"best": best, "cv_errors": np.array(params.errors)}
        return self._models[self._model_of[choice]], params.fits[self._block_of()[choice]], facts

    def _block_of(self) -> list[int]:
        """For each cell of the grid."""
        blocks = {position: i for i, block in enumerate(self._blocks) for position in block.positions}
        return [blocks[position] for position in self._model_of]

    def _place(self, block: _Block, choice: Array) -> Array:
        return jnp.argmax(jnp.asarray(block.positions) == jnp.asarray(self._model_of)[choice])

    def _cell(self, block: _Block, place: Array) -> Model:
        arrays, skeletons = zip(*(split(self._models[position]) for position in block.positions), strict=True)
        leaves = zip(zip(*arrays, strict=True), block.varies, strict=True)
        return join((jnp.stack(values)[place] if varies else values[0] for values, varies in leaves), skeletons[0])


def _blocks_of(models: tuple[Model, ...]) -> tuple[_Block, ...]:
    return tuple(
        _Block(tuple(group), tuple(leaf is not None for leaf in Cells([models[i] for i in group]).varying))
        for group in alike(models)
    )
