"""Checks of probabilities, and Bayes' rule for a product of factors of which some may be 0."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsl.data.checks import check_real
from jaxsl.runtime.pytrees import is_traced


def check_probabilities(name: str, value: Any, tolerance: float = 1e-5) -> None:
    """Require numbers >= 0 that sum to 1 along the last axis."""
    if is_traced(value):
        return
    array = np.asarray(value, dtype=float)
    if array.ndim == 0:
        raise ValueError(f"{name} must hold one probability per class or state, got {value!r}.")
    good = (array >= 0).all(axis=-1) & (np.abs(np.maximum(array, 0).sum(axis=-1) - 1) <= tolerance)
    if not good.all():
        place = tuple(np.argwhere(~good)[0].tolist()) if good.ndim else ()
        where = f" at {list(place)}" if place else ""
        raise ValueError(
            f"{name} must hold probabilities that are >= 0 and sum to 1 along the last axis, "
            f"got {array[place].tolist()}{where}."
        )


def check_priors(priors: Any, n_classes: int | None) -> None:
    if priors is None:
        return
    check_real("priors", priors, low=0, strict=True, ndim=1)
    check_probabilities("priors", priors)
    if n_classes is not None and len(priors) != n_classes:
        raise ValueError(f"priors must hold one value for each of the {n_classes} classes, got {len(priors)}.")


def log_probabilities(scores: Float[Array, "*rows K"]) -> Float[Array, "*rows K"]:
    if scores.shape[-1] > 2:
        return jax.nn.log_softmax(scores, axis=-1)
    odds = scores[..., 1] - scores[..., 0]
    total = jax.lax.optimization_barrier(jnp.log1p(jnp.exp(-jnp.where(odds > 0, odds, -odds))))
    return jnp.stack([jnp.where(odds > 0, -odds, 0) - total, jnp.where(odds > 0, 0, odds) - total], axis=-1)


def log_posterior(log_priors: Float[Array, "n K"], log_factors: list[Float[Array, "n K"]]) -> Float[Array, "n K"]:
    """The normalised product. A class of prior 0 gets probability 0.

    Where the factors rule out every class, those ruled out the fewest times remain, and the zeros are ignored.
    """
    zeros = sum((factor == -jnp.inf).astype(jnp.int32) for factor in log_factors)
    zeros = jnp.where(log_priors == -jnp.inf, len(log_factors) + 1, zeros)
    scores = log_priors + sum(jnp.where(factor == -jnp.inf, 0, factor) for factor in log_factors)
    return jax.nn.log_softmax(jnp.where(zeros == zeros.min(axis=1, keepdims=True), scores, -jnp.inf))
