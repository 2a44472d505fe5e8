"""The inverse Cholesky factor of many small matrices, from their Gram matrices or from their columns."""

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float

UNROLLED = 16
"""Up to this size, elimination is written out with the batch on the vector lanes, which beats LAPACK on a CPU."""


@jax.custom_jvp
def whitener(gram: Float[Array, "*batch p p"]) -> Float[Array, "*batch p p"]:
    """The upper-triangular `V` with `V.T @ gram @ V = I`, so that `V @ V.T` is the inverse.

    Not finite unless `gram` is positive definite. Its leading blocks whiten the leading blocks of `gram`.
    """
    return _whitener(gram)


@whitener.defjvp
def _whitener_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    v = whitener(*primals)
    change = v.mT @ (tangents[0] + tangents[0].mT) @ v / 2
    return v, -v @ (jnp.triu(change) + jnp.triu(change, 1)) / 2


def solve_positive(matrix: Float[Array, "p p"], right: Float[Array, " p"]) -> Float[Array, " p"]:
    """The solution of a positive definite system."""
    if len(matrix) > UNROLLED:
        return jax.scipy.linalg.cho_solve((jax.lax.linalg.cholesky(matrix, symmetrize_input=False), True), right)
    v = whitener(matrix)
    return (v * (v * right[:, None]).sum(axis=0)[None]).sum(axis=1)


@custom_vmap
def _whitener(gram: Array) -> Array:
    if gram.ndim == 2 or not 0 < gram.shape[-1] <= UNROLLED:
        return _by_library(gram)
    return jax.lax.platform_dependent(gram, cpu=_by_elimination, default=_by_library)


@_whitener.def_vmap
def _whitener_vmap(_size: int, _batched: list[bool], gram: Array) -> tuple[Array, bool]:
    return _whitener(gram), True


def _by_library(gram: Array) -> Array:
    lower = jax.lax.linalg.cholesky(gram, symmetrize_input=False)
    identity = jnp.broadcast_to(jnp.eye(gram.shape[-1], dtype=gram.dtype), gram.shape)
    return jax.lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True, transpose_a=True)


def _by_elimination(gram: Array) -> Array:
    p = gram.shape[-1]
    lanes = jnp.moveaxis(gram.reshape(-1, p, p), 0, -1)
    rest = jnp.concatenate([lanes, _identity(p, lanes)], axis=1)
    columns = []
    for left in range(p, 0, -1):
        first = rest[0]
        columns.append(first[left:] * jax.lax.rsqrt(first[:1]))
        rest = rest[1:, 1:] - (first[1:left] / first[:1])[:, None] * first[None, 1:]
    return jnp.stack(columns).T.reshape(gram.shape)


def orthogonalise(
    columns: Float[Array, "p+1 n batch"],
) -> tuple[Float[Array, "batch p p"], Float[Array, "batch p"], Float[Array, " batch"]]:
    """Modified Gram-Schmidt on `[design | y]`, for at most `UNROLLED` columns, without squaring the condition number.

    Returns the whitener of the design's Gram matrix, y along each whitened column, and the residual sum of squares.
    """
    p, n = len(columns) - 1, columns.shape[1]
    rest = jnp.concatenate([columns, _identity(p + 1, columns)[:, :p]], axis=1)
    whitened, along = [], []
    for _ in range(p):
        first = rest[0]
        products = (rest[:, :n] * first[None, :n]).sum(axis=1)
        scale = jax.lax.rsqrt(products[0])
        whitened.append(first[n:] * scale[None])
        along.append(products[-1] * scale)
        rest = rest[1:] - (products[1:] / products[:1])[:, None] * first[None]
    return jnp.stack(whitened).T, jnp.stack(along).T, (rest[0, :n] ** 2).sum(axis=0)


def _identity(p: int, lanes: Array) -> Array:
    return jnp.broadcast_to(jnp.eye(p, dtype=lanes.dtype)[:, :, None], (p, p, lanes.shape[-1]))
