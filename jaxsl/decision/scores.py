"""The losses that cross-validation takes besides those of a study. They do not split into bias and variance."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsl.base.checked import classifies
from jaxsl.data.arrays import per_row
from jaxsl.data.checks import check_choice
from jaxsl.decision.losses import LOSSES, Score, loss_for


class Absolute(Score):
    name = "absolute"
    classifies = False

    def __call__(self, output: Array, y: Array) -> Array:
        return jnp.abs(output - y)


class OneLessAUC(Score):
    """The chance that a row of the first class outscores one of the second. Tied scores count a half."""

    name = "auc"
    classifies = True

    def __call__(self, output: Array, y: Array) -> Array:
        raise TypeError("AUC compares rows with each other, so one row has no loss. Use `error_of`.")

    def mean(self, output: Float[Array, "n K"], y: Array, weights: Float[Array, " n"]) -> Float[Array, ""]:
        """NaN unless both classes have rows."""
        score, order = jax.lax.sort_key_val(jnp.where(weights > 0, _log_odds(output), 0), jnp.arange(len(y)))
        first, second = (jnp.where(y == label, weights, 0)[order] for label in (0, 1))
        below = jnp.pad(jnp.cumsum(second), (1, 0))  # the second class's weight before each place
        beaten, tied_too = (below[jnp.searchsorted(score, score, side)] for side in ("left", "right"))
        return first @ (beaten + tied_too) / (2 * first.sum() * second.sum())

    def check_labels(self, y: Any) -> None:
        if (count := int(np.max(y)) + 1) > 2:
            raise ValueError(f"loss='auc' needs two classes, and y has {count}. Use 'zero_one', 'log' or 'brier'.")


def _log_odds(output: Float[Array, "n K"]) -> Float[Array, " n"]:
    """Rounded to ten digits, so that rows which a fit cannot tell apart are tied however its sums were ordered."""
    log_odds = (output[:, 1] - output[:, 0]).astype(float)
    log_odds = jnp.where(jnp.abs(log_odds) < 1e-14, 0, log_odds)  # even odds leave only rounding, which has no digits
    return jax.lax.reduce_precision(log_odds, exponent_bits=11, mantissa_bits=35)


class _UsersLoss(Score):
    name = "custom"
    classifies = False
    function: Callable[[Array, Array], Any]

    def __call__(self, output: Array, y: Array) -> Array:
        losses = self.function(output, y)
        return per_row(losses, len(y), f"loss(output, y) must return one value per row, shape ({len(y)},)").astype(
            float
        )


class _UsersClassLoss(_UsersLoss):
    classifies = True


def score_for(loss: Any, models: Sequence[Any]) -> Score:
    """That of this name or function, or else the one that these models are usually scored by."""
    classify = classifies(models)
    if callable(loss):
        return (_UsersClassLoss if classify else _UsersLoss)(loss)
    own = OneLessAUC() if classify else Absolute()
    if loss is not None:
        names = [name for name, one in LOSSES.items() if one.classifies == classify]
        check_choice(f"For a {'classifier' if classify else 'regressor'}, loss", loss, [*names, own.name])
    return own if loss == own.name else loss_for(loss, models)


def has_both_classes(y: Any, weights: Any) -> Any:
    """Along the last axis."""
    return ((y == 0) & (weights > 0)).any(axis=-1) & ((y == 1) & (weights > 0)).any(axis=-1)
