"""A model that sees only some of the input columns."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from jaxsl.core.data import Schema
from jaxsl.core.trees import replace
from jaxsl.models import adopt
from jaxsl.models.base import Model, Setting
from jaxsl.models.held_out import FoldScorer, Splits
from jaxsl.solvers.status import Info


class OnColumns(Model):
    """The positions are traced, so one `vmap` covers all subsets of a size."""

    model: Model
    columns: Int[Any, " chosen"]
    dtype: str = eqx.field(default="float64", static=True)

    narrows_inputs: ClassVar[bool] = True

    @property
    def is_classifier(self) -> bool:
        return self.model.is_classifier

    @property
    def n_classes(self) -> int | None:
        return getattr(self.model, "n_classes", None)

    @property
    def heeds_weights(self) -> bool:
        return self.model.heeds_weights

    def bind(self, schema: Schema, x: np.ndarray, n_classes: int | None, dtype: str) -> Self:
        if self.model.categorical_columns(schema):
            raise ValueError(
                f"This {self.model.name} names particular columns, so it cannot be fitted to subsets of them. "
                "Encode those columns as numbers, and name none."
            )
        schema.refuse_text()
        own = Schema(None, (None,) * len(self.columns))
        return replace(self, model=self.model.bind(own, x[:, self.columns], n_classes, dtype), dtype=dtype)

    def train(self, key: PRNGKeyArray, x: Array, y: Array, weights: Any = None) -> tuple[PyTree, Info]:
        return adopt.train(self.model, self.dtype, key, jnp.asarray(x)[:, self.columns], y, weights)

    def apply(self, params: PyTree, x: Array) -> Array:
        return adopt.apply(self.model, self.dtype, params, jnp.asarray(x)[:, self.columns])

    def shared_by_shortcuts(self) -> PyTree:
        return self.model

    def fold_scorer(self, cells: Sequence[Any], setting: Setting, splits: Splits, predict: bool) -> FoldScorer | None:
        return self.model.subset_scorer(np.stack([cell.columns for cell in cells]), setting, splits, predict)
