"""Label noise, integrated exactly for any model whose predictions are `H @ y`.

With `y = f + noise`, the mean prediction is `H f`, and the noise adds `sum_j H_ij^2 sigma_j^2` to the variance. Column
`j` of `H sigma` is the fit to a `y` that is `sigma_j` in row `j` and 0 elsewhere. Under `vmap`, all that depends only
on the inputs is computed once for these fits.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsl.data.arrays import TrainingSet, mean_loss


class Integrated(NamedTuple):
    mean: Float[Array, "*cells points"]
    variance: Float[Array, "*cells points"]
    train_error: Float[Array, "*cells"]


def noise_at(noise_sd: Any, x: Float[Array, "n d"]) -> Float[Array, " n"]:
    """The standard deviation of each row's label."""
    return (
        jnp.asarray(noise_sd(x), x.dtype).reshape(len(x)) if callable(noise_sd) else jnp.full(len(x), noise_sd, x.dtype)
    )


def integrated(
    predict: Callable[[Array], tuple[Array, Any]], data: TrainingSet, noise_sd: Any
) -> tuple[Integrated, Any]:
    """`predict(y)` gives the outputs at the training rows and then the test points, and anything else about the fit."""
    n, sd = len(data.y), jnp.where(data.weights > 0, noise_at(noise_sd, data.x), 0)
    outputs, about = jax.vmap(predict)(jnp.concatenate([data.y[None], jnp.diag(sd)]))
    mean, responses = outputs[0].astype(float), jnp.moveaxis(outputs[1:], 0, -1).astype(float)
    variance, own = (responses**2).sum(axis=-1), jnp.diagonal(responses[..., :n, :], axis1=-2, axis2=-1)
    y, sd, weights = (jnp.broadcast_to(part, own.shape) for part in (data.y, sd, data.weights))
    errors = (mean[..., :n] - y) ** 2 + variance[..., :n] + sd * (sd - 2 * own)
    found = Integrated(mean[..., n:], variance[..., n:], mean_loss(errors, weights))
    return found, jax.tree.map(lambda stack: stack[0], about)
