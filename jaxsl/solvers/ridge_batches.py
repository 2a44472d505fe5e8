"""Ridge regression for a whole chunk of training sets, many penalties and nested widths at once.

These solvers trade generality for speed, so each also returns a condition number. Times the machine's epsilon it
bounds the relative error, and the caller sends a training set where that is too large to a more careful solver.

A problem is the Gram matrix of `[design | y]`, or those columns themselves. A penalty is a matrix `P` with a last
column for y too, and stands for `||P @ [theta, -1]||^2`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxsl.solvers.whitening import orthogonalise, whitener


class Solutions(NamedTuple):
    theta: Float[Array, "sets penalties widths q"]
    rss: Float[Array, "sets penalties widths"]
    condition: Float[Array, " sets"]


def solve_by_cholesky(
    gram: Float[Array, "sets q+1 q+1"],
    penalty: Float[Array, "#sets q q+1"] | None,
    l2: Float[Array, " penalties"],
    widths: Float[Array, "widths q"],
    typical: Array,
    n_rows: Int[Array, " sets"] | None = None,
) -> Solutions:
    """One factorisation per penalty serves every width. `widths` marks each one's leading columns with 1.

    `typical` is the usual size of a diagonal entry: a column that has cancelled to rounding is far below it.
    `n_rows` counts those of positive weight. As many unpenalised columns interpolate them, and leave no residual.
    """
    total = gram[:, None]
    if penalty is not None:
        total = total + l2[None, :, None, None] * (penalty.mT @ penalty)[:, None]
    v = whitener(total[..., :-1, :-1])
    along = (v * total[..., :-1, -1:]).sum(axis=-2)
    sizes = jnp.diagonal(total, axis1=-2, axis2=-1)
    objective = sizes[..., -1:] - along**2 @ widths.T
    theta, rss = _nested(v, along, objective, penalty, l2, widths)
    interpolates = False
    if n_rows is not None:
        interpolates = (n_rows[:, None, None] == widths.sum(axis=1)[None, None]) & (l2 == 0)[None, :, None]
    lost = _cancellation(sizes[..., -1:], jnp.where(interpolates, jnp.inf, rss))
    condition = jnp.maximum(_inflation(v, sizes[..., :-1], typical), lost)
    return Solutions(theta, jnp.where(interpolates, 0, rss), condition)


def solve_by_orthogonalising(
    columns: Float[Array, "q+1 n sets"],
    penalty: Float[Array, "1 q q+1"] | None,
    l2: Float[Array, " penalties"],
    widths: Float[Array, "widths q"],
    typical: Array,
) -> Solutions:
    """The same answers with about the square root of the condition number."""
    sets, q = columns.shape[-1], widths.shape[1]
    stacked, sizes = jnp.broadcast_to(columns[..., None], (*columns.shape, len(l2))), typical
    if penalty is not None:
        extra = penalty.T[..., None] * jnp.sqrt(l2)[None, None, None]
        stacked = jnp.concatenate([stacked, jnp.broadcast_to(extra, (q + 1, q, sets, len(l2)))], axis=1)
        sizes = l2[None, :, None] * (penalty[:, None, :, :-1] ** 2).sum(axis=2)
    v, along, residual = orthogonalise(stacked.reshape(q + 1, -1, sets * len(l2)))
    v, along = v.reshape(sets, -1, q, q), along.reshape(sets, -1, q)
    objective = residual.reshape(sets, -1, 1) + along**2 @ (1 - widths).T
    theta, rss = _nested(v, along, objective, penalty, l2, widths)
    rss, condition = jnp.maximum(rss, 0), jnp.sqrt(_inflation(v, sizes, typical))
    if penalty is not None:
        # Where only a tiny penalty holds a direction, as for a constant column, its coefficient should be near 0.
        # The rounding in that column is fitted to the residuals, and magnified by the whole condition number.
        misfit = jnp.sqrt(rss[..., -1] / typical)
        share = misfit / (misfit + jnp.linalg.norm(theta[..., -1, :], axis=-1))
        magnified = typical * (v**2).sum(axis=(-2, -1)) * share
        condition = jnp.maximum(condition, jnp.where((l2[None] > 0) & (misfit > 0), magnified, 0).max(axis=1))
    return Solutions(theta, rss, condition)


def solve_path(gram: Float[Array, "sets q+1 q+1"], l2: Float[Array, " penalties"], scale: Array) -> Solutions:
    """For the penalty `||theta||^2`, one factorisation serves every `l2`. `scale` bounds the entries of `gram`."""
    theta, explained, lowest = jax.lax.platform_dependent(gram, l2, cpu=_by_tridiagonal, default=_by_eigenvectors)
    size = gram[:, -1:, -1:]
    rss = size - explained[..., None]
    return Solutions(theta[:, :, None], rss, jnp.maximum(scale / jnp.maximum(lowest, 0), _cancellation(size, rss)))


def solve_dual(
    rows: Float[Array, "sets n p"],
    y: Float[Array, "sets n"],
    null: Float[Array, "sets n"],
    weightless: Bool[Array, "sets n"],
    l2: Float[Array, " penalties"],
) -> tuple[Float[Array, "sets penalties p"], Float[Array, "sets penalties"], Float[Array, " sets"]]:
    """The path when `p > n`, as a combination of the rows.

    `null` is a unit vector that centring removed, or 0, and the `weightless` rows are 0. The kernel would be singular
    in those directions, and `y` has no part in them, so they are given an eigenvalue of the usual size. The last result
    is the kernel's condition number, or for one penalty its root.
    """
    kernel = rows @ rows.mT
    scale, usual = jnp.linalg.norm(kernel, axis=(1, 2)), jnp.trace(kernel, axis1=1, axis2=2) / y.shape[1]
    singular = null[:, :, None] * null[:, None] + jnp.eye(y.shape[1], dtype=y.dtype)[None] * weightless[:, None]
    kernel = kernel + usual[:, None, None] * singular
    if len(l2) > 1:
        mix, lowest = solve_penalised(kernel, y, l2)
        theta, condition = mix @ rows, scale / jnp.where(lowest > 0, jnp.maximum(lowest, l2.min()), 0)
    else:
        # A Cholesky factor is quicker. Two corrections from the rows' own residuals win back the digits that squaring
        # lost, which matters near `p = n`, where the kernel is always ill-conditioned.
        v = whitener(kernel + l2[0] * jnp.eye(y.shape[1], dtype=y.dtype)[None])

        def correct(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            change = (y[:, None] - state[0] @ rows.mT - l2[0] * state[1]) @ v @ v.mT
            return state[0] + change @ rows, state[1] + change

        theta, mix = jax.lax.fori_loop(0, 3, correct, (jnp.zeros_like(rows[:, :1]), jnp.zeros_like(y[:, None])))
        condition = jnp.sqrt(scale * (v**2).sum(axis=(1, 2)))
    return theta, l2[None] ** 2 * (mix**2).sum(axis=-1), condition


def solve_penalised(
    matrix: Float[Array, "sets n n"], right: Float[Array, "sets n"], l2: Float[Array, " penalties"]
) -> tuple[Float[Array, "sets penalties n"], Float[Array, " sets"]]:
    """The solutions of `(matrix + l2 I) x = right`, and a lower bound on the eigenvalues of those matrices."""
    gram = jnp.block([[matrix, right[:, :, None]], [right[:, None], jnp.zeros_like(right[:, :1, None])]])
    solutions, _, lowest = jax.lax.platform_dependent(gram, l2, cpu=_by_tridiagonal, default=_by_eigenvectors)
    return solutions, lowest


def _by_eigenvectors(gram: Array, l2: Array) -> tuple[Array, Array, Array]:
    """The solutions, the sums of squares that they explain, and the least eigenvalue of any penalised matrix."""
    values, vectors = jnp.linalg.eigh(gram[:, :-1, :-1], symmetrize_input=False)
    along = (vectors * gram[:, :-1, -1:]).sum(axis=1)[:, None]
    shrunk = along / (values[:, None] + l2[None, :, None])
    return shrunk @ vectors.mT, (shrunk * (along + l2[None, :, None] * shrunk)).sum(axis=-1), values[:, 0] + l2.min()


def _by_tridiagonal(gram: Array, l2: Array) -> tuple[Array, Array, Array]:
    """The same, with a lower bound on the eigenvalue, from only the first and cheapest stage of `eigh`.

    With y first, the reflections also turn the right-hand side into a multiple of the first unit vector.
    """

    def reduce(matrix: Array) -> tuple[Array, Array, Array]:  # transposed, these are stored as LAPACK stores them
        reflected, diagonal, beside, taus = jax.lax.linalg.tridiagonal(matrix.T)
        return jax.lax.linalg.householder_product(reflected[1:, :-1], taus).T, diagonal, beside

    basis, diagonal, beside = jax.lax.map(reduce, jnp.roll(gram, 1, axis=(1, 2)))
    diagonal, beside = diagonal.T[1:, :, None], beside.T[..., None]

    def eliminate(below: Array, line: tuple[Array, Array]) -> tuple[Array, Array]:
        inverse = 1 / (line[0] + l2[None] - below)
        return line[1] ** 2 * inverse, inverse

    def substitute(state: tuple[Array, ...], line: tuple[Array, Array]) -> tuple[tuple[Array, ...], Array]:
        (above, squares, corner, trace), (link, inverse) = state, line
        value, least = -link * inverse * above, inverse[:, jnp.argmin(l2)]
        corner = least + (link[:, 0] * least) ** 2 * corner  # the inverse's next diagonal entry, at the least l2
        return (value, squares + value**2, corner, trace + jnp.where(least > 0, corner, jnp.inf)), value

    zeros = jnp.zeros((len(gram), len(l2)), gram.dtype)
    inverses = jax.lax.scan(eliminate, zeros, (diagonal, beside), reverse=True)[1]
    start = zeros - 1, zeros, zeros[:, 0], zeros[:, 0]
    (_, squares, _, trace), solution = jax.lax.scan(substitute, start, (beside, inverses))
    explained, lowest = solution[0] * beside[0] + l2[None] * squares, 1 / trace
    return jnp.moveaxis(solution, 0, -1) @ basis, explained, lowest


def _nested(
    v: Array, along: Array, objective: Array, penalty: Array | None, l2: Array, widths: Array
) -> tuple[Array, Array]:
    """The whitener is triangular, so a narrower model sums fewer of the same terms."""
    theta = ((v * along[..., None, :]) @ widths.T).mT
    if penalty is None:
        return theta, objective
    rows = penalty[0] if len(penalty) == 1 else penalty[:, None]
    charged = theta @ rows[..., :-1].mT - penalty[:, None, None, :, -1]
    return theta, objective - l2[None, :, None] * (charged**2).sum(axis=-1)


def _inflation(v: Array, sizes: Array, typical: Array) -> Array:
    """The sum of the variance inflation factors, which is within a factor q of the scaled condition number."""
    return (jnp.maximum(sizes, typical) * (v**2).sum(axis=-1)).sum(axis=-1).max(axis=1)


def _cancellation(size: Array, rss: Array) -> Array:
    """A residual sum of squares found by subtraction has lost this much. It may lose two digits more than theta."""
    return (size / jnp.maximum(100 * rss, 0)).max(axis=(1, 2))
