"""The axes of greatest variance, for NumPy and JAX arrays alike, and for columns of very different scales.

`eigh` finds each variance only to within the rounding of the largest, so beside a column of scale 1e8, those of scale 1
are lost. The axes that it gives for them still span the right space, though. So the rows are projected on these axes,
where the large variance is absent, and `eigh` is applied again. Most data need no second round.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxsl.data.arrays import ROUNDING
from jaxsl.runtime.effort import at_most
from jaxsl.runtime.precision import never_tf32

_MOST_ROUNDS = 6  # in float64, each settles standard deviations that span a factor of 8,000 or more


class _Axes(NamedTuple):
    variances: Float[Any, " d"]
    """Descending."""
    axes: Float[Any, "d d"]
    settled: Bool[Any, " d"]
    """Whether a variance is known to at least half its digits."""
    rounds: Any


def principal_axes(
    centred: Float[Any, "n d"], shares: Float[Any, " n"], mean: Float[Any, " d"], count: int
) -> Float[Any, "d count"]:
    """The first `count` unit axes, with zeros for any along which the rows vary only by rounding.

    `shares` are the rows' weights, which add up to 1, and `mean` is what was subtracted from them.
    """
    xp, eps = centred.__array_namespace__(), np.finfo(centred.dtype).eps
    variances, axes = (_decompose if xp is np else _differentiable)(centred, shares, count)
    variances, axes = variances[:count], axes[:, :count]
    # A score carries the rounding of the columns that it is made of, and a trace of that of the widest.
    spread = xp.sqrt(shares @ centred**2)
    rounding = (eps**0.75 * spread + ROUNDING * eps * xp.abs(mean)) @ xp.abs(axes) + eps**1.25 * spread.max()
    return axes * (variances > rounding**2)[None]


def _decompose(centred: Any, shares: Any, count: int) -> tuple[Any, Any]:
    xp, d, resolution = centred.__array_namespace__(), centred.shape[1], np.finfo(centred.dtype).eps ** 0.5

    def covariance(columns: Any) -> Any:
        return (columns.T * shares[None]) @ columns

    def descending_eigh(matrix: Any) -> tuple[Any, Any]:
        values, vectors = xp.linalg.eigh(matrix)
        return values[::-1], vectors[:, ::-1]

    def is_unfinished(found: _Axes) -> Any:
        return ~found.settled[count - 1] & (found.rounds < _MOST_ROUNDS)

    def refine(found: _Axes) -> _Axes:
        variances, axes, settled, rounds = found
        # Rounding leaves a little of the large components in the small ones. Regress it out.
        divisors = xp.where(settled & (variances > 0), variances, xp.inf)
        axes = axes - axes @ (covariance(centred @ axes) * ~settled[None] / divisors[:, None])

        # To keep the shapes fixed, the settled axes stay in the matrix, apart from the others and above them.
        both_open = ~settled[:, None] & ~settled[None]
        block = xp.where(both_open, covariance(centred @ axes), 0)
        values, turn = descending_eigh(block + xp.diag(2 * xp.trace(block) * settled))
        axes = axes @ xp.where(both_open, turn, xp.eye(d, dtype=axes.dtype))
        is_resolved = values >= resolution * values[xp.argmin(settled)]
        return _Axes(xp.where(settled, variances, values), axes, settled | is_resolved, rounds + 1)

    variances, axes = descending_eigh(covariance(centred))
    found = _Axes(variances, axes, variances >= resolution * variances[0], np.int32(1))
    if xp is np:
        while is_unfinished(found):
            found = refine(found)
        return found[:2]
    with at_most(1):
        return jax.lax.while_loop(is_unfinished, refine, found)[:2]


_differentiable = jax.custom_jvp(_decompose, nondiff_argnums=(2,))


@_differentiable.defjvp
@never_tf32
def _decompose_jvp(count: int, primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    """The usual derivative of eigenvectors, because `jax.grad` cannot go back through a `while_loop`."""
    variances, axes = _differentiable(*primals, count)

    def covariance_along_axes(centred: Any, shares: Any) -> Any:
        return ((scores := centred @ axes).T * shares[None]) @ scores

    change = jax.jvp(covariance_along_axes, primals, tangents)[1]
    distances = variances[None] - variances[:, None]
    return (variances, axes), (jnp.diagonal(change), axes @ (change / jnp.where(distances == 0, jnp.inf, distances)))
