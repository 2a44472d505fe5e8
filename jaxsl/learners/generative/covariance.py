"""Whitens the covariances of LDA and QDA, without the redundant columns if those make them singular."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, Float

from jaxsl.learners.generative.gaussian import nearness_to_singular, rounding_variance
from jaxsl.runtime.precision import never_tf32
from jaxsl.solvers.whitening import whitener


class Spread(NamedTuple):
    """How the training rows vary, within the classes and between them."""

    covariances: Float[Array, "k d d"]
    """One for LDA, and one per class for QDA."""
    enough_rows: Bool[Array, " k"]
    """Whether each one's divisor is positive."""
    within: Float[Array, "d d"]
    """The covariance about the classes' means, pooled and with no shrinkage."""
    means: Float[Array, "K d"]
    """Measured from `centre`."""
    centre: Float[Array, " d"]


def whiten(spread: Spread, present: Bool[Array, " k"]) -> tuple[Float[Array, "k d d"], Bool[Array, ""]]:
    """A finite whitener as in `GaussianParams`, and whether a covariance is singular even without redundant columns.

    The identity stands in for a singular covariance, and for that of a class that is not `present`.
    """
    identity = jnp.eye(len(spread.centre), dtype=spread.covariances.dtype)[None]
    covariances = jnp.where(present[:, None, None], spread.covariances, identity)
    fixed = jax.lax.stop_gradient(spread._replace(covariances=covariances))

    def is_regular(v: Array) -> Bool[Array, " k"]:
        variances = jnp.diagonal(fixed.covariances, axis1=1, axis2=2)
        return ~present | ((nearness_to_singular(variances, v, fixed.centre[None]) < 1) & fixed.enough_rows)

    whole = whitener(fixed.covariances)
    regular = is_regular(whole)
    singular = ~regular.all()

    def second_try() -> tuple[Array, Array]:
        reduced, relations, hold_over_all_rows = _without_redundant_columns(fixed)
        mended = singular & hold_over_all_rows & is_regular(reduced).all()
        unmended = jnp.where(regular[:, None, None], whole, identity)
        return jnp.where(mended, reduced + relations[None], unmended), singular & ~mended

    v, still_singular = jax.lax.cond(_in_any_fit(singular), second_try, lambda: (whole, singular))
    return _with_derivative(covariances, v), still_singular


def _without_redundant_columns(spread: Spread) -> tuple[Float[Array, "k d d"], Float[Array, "d d"], Bool[Array, ""]]:
    """Drop each column that, within the classes, is constant or a combination of earlier ones.

    Returns the whiteners of the other columns; for each dropped column, a row with its coefficients; and whether the
    classes' means obey these relations too, so that they hold over all rows. The covariance of all rows could not
    tell this as well, because classes that lie far apart would drown the spread within them in rounding.
    """
    places, variances = jnp.arange(len(spread.centre)), jnp.diagonal(spread.within)
    d, rounding = len(places), rounding_variance(variances, spread.centre)

    # Gaussian elimination on `[covariance | identity]`. When its turn comes, row j holds on the right the combination
    # of columns that is column j's residual, and on the left diagonal that residual's variance.
    # The pooled covariance comes first, and decides for all which columns to skip.
    def eliminate(j: Array, tables: Array) -> Array:
        row = tables[:, j]
        varies = row[0, j] > (rounding * row[0, d:] ** 2).sum()
        slopes = jnp.where((varies & (places > j))[None], tables[:, :, j] / row[:, j, None], 0)
        return tables - slopes[:, :, None] * row[:, None]

    matrices = jnp.concatenate([spread.within[None], spread.covariances])
    identities = jnp.broadcast_to(jnp.eye(d, dtype=matrices.dtype), matrices.shape)
    tables = jax.lax.fori_loop(0, d, eliminate, jnp.concatenate([matrices, identities], axis=2))
    pivots, residuals = jnp.diagonal(tables, axis1=1, axis2=2), tables[:, :, d:]

    kept = pivots[0] > (rounding[None] * residuals[0] ** 2).sum(axis=1)
    v = jnp.where(kept[None, :, None], residuals[1:] * jax.lax.rsqrt(pivots[1:])[:, :, None], 0).mT
    rounding_of_means = rounding_variance(variances + (spread.means**2).max(axis=0), spread.centre)
    gaps = jnp.abs(spread.means @ residuals[0].T).max(axis=0)
    same_means = gaps <= jnp.sqrt((rounding_of_means[None] * residuals[0] ** 2).sum(axis=1))
    return v, jnp.where(kept[:, None], 0, -jnp.tril(residuals[0], -1)), (kept | same_means).all()


@custom_vmap
def _in_any_fit(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """Under `vmap`, one flag for the whole batch. With a flag for each fit, `cond` would always run both branches."""
    return flag


@_in_any_fit.def_vmap
def _in_any_fit_vmap(_size: int, _batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return _in_any_fit(flags.any()), False


@jax.custom_jvp
def _with_derivative(covariances: Array, v: Array) -> Array:
    """`v`, as a function of the covariances that it whitens.

    Differentiating the steps that found it would bring in the NaNs of a first try that failed.
    """
    return v


@_with_derivative.defjvp
@never_tf32
def _whitener_derivative(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    v = _with_derivative(*primals)
    upper = jnp.triu(v)
    change = upper.mT @ tangents[0] @ upper
    return v, -upper @ (jnp.triu(change) + jnp.triu(change, 1)) / 2
