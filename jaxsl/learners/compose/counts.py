"""How often each row is among many random draws, in time and memory that do not depend on how many there are.

Row by row, the count is binomial or hypergeometric, given the draws that the earlier rows have left. JAX has no
hypergeometric sampler, and one method serves both: the ratio of uniforms (Stadlober, 1990).
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxsl.runtime.effort import at_most, only_if

_MOST_TRIES = 200  # a try succeeds more than one time in five, so only weights that overflow use them up


def share_out(
    key: PRNGKeyArray, draws: Array, weights: Float[Array, " n"], with_replacement: bool
) -> Float[Array, " n"]:
    """Multinomial counts, in proportion to `weights`; or without replacement, from so many items of each row.

    Rows of weight 0 change none of the other counts.
    """
    draws, weights = jax.lax.stop_gradient((draws.astype(weights.dtype), weights))
    sample = _binomial if with_replacement else _hypergeometric

    def one_row(remaining: Array, row: tuple[PRNGKeyArray, Array, Array]) -> tuple[Array, Array]:
        key, own, later = row
        count = jnp.where(own > 0, sample(key, remaining, own, later), 0)
        return remaining - count, count

    def all_rows() -> Array:
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.cumsum(weights > 0, dtype=jnp.uint32))
        later_weights = jnp.append(jax.lax.cumsum(weights, reverse=True)[1:], 0)
        return jax.lax.scan(one_row, draws, (keys, weights, later_weights))[1]

    return only_if(draws > 0, all_rows, jnp.zeros_like(weights))


def _binomial(key: PRNGKeyArray, draws: Array, own: Array, others: Array) -> Array:
    share = own / (own + others)
    mode, log_odds = jnp.minimum(jnp.floor((draws + 1) * share), draws), jnp.log(own / others)

    def log_ratio(step: Array) -> Array:
        return step * log_odds - _log_factorial_ratio(mode, step) - _log_factorial_ratio(draws - mode, -step)

    return _ratio_of_uniforms(key, log_ratio, mode, draws * share, draws * share * (others / (own + others)))


def _hypergeometric(key: PRNGKeyArray, draws: Array, own: Array, others: Array) -> Array:
    total = own + others
    mode, mean = jnp.floor((draws + 1) * (own + 1) / (total + 2)), draws * own / total
    variance = mean * (others / total) * (total - draws) / jnp.maximum(total - 1, 1)

    def log_ratio(step: Array) -> Array:
        # Own items drawn, own items left, others drawn and others left: the chance is 1 over their factorials.
        table = (mode, step), (own - mode, -step), (draws - mode, -step), (others - draws + mode, step)
        return -jnp.stack([_log_factorial_ratio(*entry) for entry in table]).sum(axis=0)

    return _ratio_of_uniforms(key, log_ratio, mode, mean, variance)


def _ratio_of_uniforms(
    key: PRNGKeyArray, log_ratio: Callable[[Array], Array], mode: Array, mean: Array, variance: Array
) -> Array:
    """One count. `log_ratio(step)` is `log(P(mode + step) / P(mode))`."""
    width = 2 * jnp.sqrt(2 / math.e * (variance + 0.5)) + 3 - 2 * math.sqrt(3 / math.e)

    def propose(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        tries = state[0]
        u, v = jax.random.uniform(jax.random.fold_in(key, tries), (2,), mean.dtype)
        step = jnp.floor(mean - mode + 0.5 + width * (v - 0.5) / (1 - u))
        accepted = 2 * jnp.log(1 - u) <= log_ratio(step)
        return tries + 1, jnp.where(accepted, step, 0), accepted

    start = jnp.uint32(0), jnp.zeros_like(mode), ~(variance > 0)
    with at_most(2):  # as a rule
        return mode + jax.lax.while_loop(lambda state: ~state[2] & (state[0] < _MOST_TRIES), propose, start)[1]


def _log_factorial_ratio(count: Array, step: Array) -> Array:
    """`log((count + step)! / count!)`, to within 0.0002, and infinite where `count + step` is negative.

    For a large count, the difference of two `gammaln` would be all rounding. This subtracts their Stirling series.
    """

    def remainder(z: Array) -> Array:
        return 1 / (12 * z + 2 / (5 * z + 53 / (42 * z)))

    old, new = count + 1, count + 1 + step
    ratio = (old - 0.5) * jnp.log1p(step / old) + step * (jnp.log(new) - 1) + remainder(new) - remainder(old)
    return jnp.where(new >= 1, ratio, jnp.inf)
