"""Densities of, and draws from, one multivariate normal distribution for each class."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray


def nonzero(values: Array) -> Array:
    """A safe divisor."""
    return jnp.where(values > 0, values, 1)


def log_normal(x: Float[Array, "n d"], means: Float[Array, "K d"], whitener: Array) -> Float[Array, "n K"]:
    """`log N(x; mu_k, S_k)`, for a `whitener` as in `GaussianParams`."""
    if whitener.ndim == 2:
        scales = jnp.broadcast_to(whitener, means.shape)
        z = (x[:, None] - means[None]) * scales[None]
    else:
        scales, v = jnp.diagonal(whitener, axis1=1, axis2=2), jnp.triu(whitener)
        if len(v) == 1:  # without the barrier, the product is made again for each class
            z = jax.lax.optimization_barrier(x @ v[0])[:, None] - (means @ v[0])[None]
        else:
            z = jnp.einsum("nkd,kde->nke", x[:, None] - means[None], v)
    constants = jnp.where(scales == 0, 0, jnp.log(nonzero(scales)) - math.log(2 * math.pi) / 2).sum(axis=1)
    return constants[None] - (z**2).sum(axis=2) / 2


def draw_normal(key: PRNGKeyArray, y: Int[Array, " n"], means: Float[Array, "K d"], roots: Array) -> Array:
    """One row from each class of `y`, whose covariance is `root.T @ root`. Roots are shaped like whiteners."""
    z = jax.random.normal(key, (len(y), means.shape[1]), means.dtype)
    if roots.ndim == 2:
        return means[y] + z * jnp.broadcast_to(roots, means.shape)[y]
    spread = jnp.einsum("nd,kde->nke", z, roots)
    return means[y] + (spread[:, 0] if len(roots) == 1 else spread[jnp.arange(len(y)), y])
