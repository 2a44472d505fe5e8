"""The base of the learners that do regression or classification, as their field `task` says."""

from typing import ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxsl.core.checks import check_choice
from jaxsl.core.data import Schema
from jaxsl.models import traits
from jaxsl.models.base import Model
from jaxsl.models.classifier import count_classes, membership
from jaxsl.solvers.status import Status


class EitherTask(Model):
    """Classification is regression on the class indicators, whose means are the class shares.

    These learners compare distances, thresholds or errors, and float32 would make false ties. So they compute in the
    precision of their data, whatever `dtype` is.
    """

    task: eqx.AbstractVar[str]
    n_classes: int | None = eqx.field(default=None, static=True, kw_only=True, repr=False)
    dtype: str | None = eqx.field(default=None, static=True, init=False, repr=False)

    narrows_inputs: ClassVar[bool] = True
    heeds_weights = True

    def __check_init__(self) -> None:
        check_choice("task", self.task, ("regression", "classification"))

    @property
    def is_classifier(self) -> bool:
        return self.task == "classification"

    def ignores_dtype(self) -> bool:
        return True

    def bind(self, schema: Schema, x: np.ndarray, n_classes: int | None, dtype: str) -> Self:
        traits.check_width(self, schema.width)
        return super().bind(schema, x, n_classes, dtype)

    def targets(self, y: Array, weights: Float[Array, " n"]) -> Float[Array, "n K"]:
        """`y` as one column, or the class indicators. A row of weight 0 gets zeros."""
        columns = membership(y, count_classes(self, y)) if self.is_classifier else y[:, None]
        return jnp.where(weights[:, None] > 0, columns.astype(weights.dtype), 0)

    def output(self, means: Float[Array, "*rows K"]) -> Array:
        """What `apply` returns for these predictions of the targets."""
        return jnp.log(jnp.maximum(means, 0)) if self.is_classifier else means[..., 0]

    def status_of(self, targets: Float[Array, "n K"]) -> Int[Array, ""]:
        return Status.MISSING_CLASS.where(self.is_classifier and ~targets.any(axis=0).all())
