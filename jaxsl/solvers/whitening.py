"""The inverse Cholesky factor of many small matrices, from their Gram matrices or from their columns."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap, sequential_vmap
from jaxtyping import Array, Float

from jaxsl.runtime.precision import never_tf32

UNROLLED = 16
"""Up to this size, elimination is written out with the batch on the vector lanes, which beats LAPACK on a CPU."""


@jax.custom_jvp
def whitener(gram: Float[Array, "*batch p p"]) -> Float[Array, "*batch p p"]:
    """The upper-triangular `V` with `V.T @ gram @ V = I`, so that `V @ V.T` is the inverse.

    Not finite unless `gram` is positive definite. Its leading blocks whiten the leading blocks of `gram`.
    """
    return _whitener(gram)


@whitener.defjvp
@never_tf32  # this rule is traced when a gradient is taken, which can be after the model's methods have returned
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


def solve_checked(
    matrix: Float[Array, "p p"], right: Float[Array, "m p"], sizes: Float[Array, " p"]
) -> tuple[Float[Array, "m p"], Float[Array, ""]]:
    """`right @ inverse(matrix)`, and the condition number `sizes @ diagonal(inverse(matrix))`.

    For a large matrix the inverse would cost more than the solution, so the condition number is estimated from
    three fixed Gaussian probes. The chance that it is 10^6 times too small is about 10^-9.
    """
    if len(matrix) <= UNROLLED:
        v = whitener(matrix)
        return right @ v @ v.T, sizes @ (v**2).sum(axis=1)
    probes = np.random.default_rng(0).standard_normal((3, len(matrix))).astype(matrix.dtype) * jnp.sqrt(sizes)[None]
    # On a CPU, a matrix stays in the cache if all its steps are taken before the next one's.
    solve = {"cpu": sequential_vmap(_solve_and_probe), "default": _solve_and_probe}
    return jax.lax.platform_dependent(matrix, jnp.concatenate([probes, right]), **solve)


def _solve_and_probe(matrix: Array, rows: Array) -> tuple[Array, Array]:
    lower = jax.lax.linalg.cholesky(matrix.T, symmetrize_input=False)  # as LAPACK stores it, and the same matrix
    half = jax.lax.linalg.triangular_solve(lower, rows, lower=True, transpose_a=True)
    return jax.lax.linalg.triangular_solve(lower, half[3:], lower=True), (half[:3] ** 2).sum() / 3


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
    rest, rows = jnp.moveaxis(gram.reshape(-1, p, p), 0, -1), []
    for _ in range(p):
        rows.append(first := rest[0])
        rest = rest[1:, 1:] - (first[1:] / first[:1])[:, None] * first[None, 1:]
    return _from_rows(rows).reshape(gram.shape)


def _from_rows(rows: list[Array]) -> Float[Array, "batch p p"]:
    """The whitener from the rows that elimination leaves, each starting at its pivot, with the batch last."""
    p = len(rows)
    factor = jnp.stack([jnp.pad(row[: p - k], ((k, 0), (0, 0))) for k, row in enumerate(rows)])
    pivots = jnp.stack([row[0] for row in rows])
    ratios, identity = factor / pivots[:, None], jnp.eye(p, dtype=factor.dtype)

    def substitute(step: Array, inverse: Array) -> Array:
        k = p - 1 - step
        # Written out, the sum fuses into one loop. As a reduction over so short an axis it is five times slower.
        known = sum(ratios[k, j][None] * inverse[j] for j in range(1, p))
        row = jnp.broadcast_to(identity[k][:, None], inverse.shape[1:]) - known
        return jax.lax.dynamic_update_index_in_dim(inverse, jax.lax.optimization_barrier(row), k, 0)

    inverse = jax.lax.fori_loop(0, p, substitute, jnp.zeros_like(factor))
    return jnp.moveaxis(inverse * jax.lax.rsqrt(pivots)[None], -1, 0)


def orthogonalise(
    columns: Float[Array, "p+1 n batch"],
) -> tuple[Float[Array, "batch p p"], Float[Array, "batch p"], Float[Array, " batch"]]:
    """Modified Gram-Schmidt on `[design | y]`, for at most `UNROLLED` columns, without squaring the condition number.

    Returns the whitener of the design's Gram matrix, y along each whitened column, and the residual sum of squares.
    """
    rest, rows = columns, []
    for _ in range(len(columns) - 1):
        rows.append(products := (rest * rest[:1]).sum(axis=1))
        rest = rest[1:] - (products[1:] / products[:1])[:, None] * rest[:1]
    along = jnp.stack([row[-1] * jax.lax.rsqrt(row[0]) for row in rows])
    return _from_rows(rows), along.T, (rest[0] ** 2).sum(axis=0)
