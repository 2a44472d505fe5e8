"""Polynomials in one input on a GPU, where a fit takes as long as its passes over memory.

For Chebyshev polynomials, `T_i T_j = (T_(i+j) + T_|i-j|) / 2`. So up to degree `D` the Gram matrix of `[X | y]` follows
from `3 D + 3` weighted sums: those of `T_0..T_2D`, of `y T_0..y T_D`, and of `y^2`. One pass over `x` and `y` gives
them all, and the design is never stored. The rest is `ridge_cholesky`, which declines an ill-conditioned set.

It applies to training sets that are drawn afresh, with a few rows per coefficient, if the model has an intercept and
does not standardise, and if the reference sample is well conditioned in these coordinates under every penalty.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.polynomial.chebyshev import chebvander

from jaxsl.base.fitter import Fitter
from jaxsl.learners.linear.bases import Polynomial
from jaxsl.learners.linear.fitters.primal import RidgeCholesky, Sweep
from jaxsl.runtime import devices
from jaxsl.runtime.pytrees import cast
from jaxsl.solvers.whitening import UNROLLED

_LEAST_ROWS_PER_COEFFICIENT = 2.5  # with fewer, most training sets would be declined
_HEADROOM = 1000  # for the training sets that are worse conditioned than the reference sample


class RidgeChebyshev(RidgeCholesky):
    name = "ridge_chebyshev"

    middle: float
    reach: float
    """`(x - middle) / reach` takes the reference sample to -1..1."""

    def _gram_of_rows(self, x: Any, y: Any, weights: Array) -> Float[Array, "sets q+1 q+1"]:
        q = self.widths.shape[1]
        t, y = cast(((x[..., 0] - self.middle) / self.reach, y - self.y_centre), weights.dtype)
        polynomials = [jnp.ones_like(t), t]
        for k in range(2, 2 * q - 1):  # the usual recurrence is so deep that XLA would store its terms in memory
            polynomials.append(2 * polynomials[k // 2] * polynomials[k - k // 2] - polynomials[k % 2])
        terms = [weights * term for term in (*polynomials, *(y * one for one in polynomials[:q]), y * y)]
        # One reduction with many results is one kernel. Summed one by one, each would read x again.
        zeros = [np.zeros((), t.dtype)] * len(terms)
        sums = jax.lax.reduce(terms, zeros, lambda a, b: list(map(jnp.add, a, b)), [1])
        return jnp.einsum("ks,kij->sij", jnp.stack(sums), _sums_to_gram(q).astype(t.dtype))


def _sums_to_gram(q: int) -> Float[np.ndarray, "sums q+1 q+1"]:
    table, (i, j) = np.zeros((3 * q, q + 1, q + 1)), np.indices((q, q))
    table[i + j, i, j] += 0.5
    table[abs(i - j), i, j] += 0.5
    columns = np.arange(q + 1)
    table[2 * q - 1 + columns, columns, q] = table[2 * q - 1 + columns, q, columns] = 1
    return table


def chebyshev_fitter(sweep: Sweep) -> Fitter | None:
    survey = sweep.survey
    model, reference, q = sweep.model, sweep.reference, sweep.reference.columns.shape[1]
    if devices.on_cpu() or survey.pooled or type(model.basis) is not Polynomial or survey.x.shape[1] > 1:
        return None
    has_rows = survey.n_train >= _LEAST_ROWS_PER_COEFFICIENT * q
    if not model.intercept or model.standardize or not 1 < q <= UNROLLED or not has_rows:
        return None
    x = survey.x[survey.weights > 0, 0]
    middle, reach = float(x.max() + x.min()) / 2, float(np.ptp(x)) / 2
    if not reach > 0:
        return None
    columns, test_columns = (chebvander((points[:, 0] - middle) / reach, q - 1) for points in (survey.x, survey.x_test))
    root_weights = np.sqrt(reference.expected_weights)[:, None]
    mix = np.triu(np.linalg.lstsq(root_weights * reference.columns, root_weights * columns)[0])
    gram, penalty = (root_weights * columns).T @ (root_weights * columns), reference.to_user @ mix
    for l2 in 0, *sweep.l2:
        if not _scaled_condition(gram + l2 * penalty.T @ penalty) < sweep.gram_limit / _HEADROOM:
            return None
    fields: dict[str, Any] = (
        sweep.fields(mix, pooled=False) | sweep.cholesky_fields(mix) | {"test_columns": test_columns}
    )
    return RidgeChebyshev(**fields, max_condition=sweep.gram_limit, middle=middle, reach=reach)


def _scaled_condition(gram: np.ndarray) -> float:
    if not (np.isfinite(gram).all() and np.diagonal(gram).all()):
        return np.inf
    spread = np.sqrt(np.diagonal(gram))
    return np.linalg.cond(gram / np.outer(spread, spread))
