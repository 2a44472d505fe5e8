"""Problems with a known truth. Their arguments can be swept by a grid."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxsl.core.checks import check_covariance, check_real, check_whole, real, whole
from jaxsl.sources.simulated import Simulated

__all__ = ["friedman1", "linear", "sine"]


class _UniformInputs(eqx.Module):
    n_features: int = eqx.field(converter=whole)

    def __call__(self, key: PRNGKeyArray, n: int) -> Array:
        return jax.random.uniform(key, (n, self.n_features))


class _GaussianInputs(eqx.Module):
    n_features: int = eqx.field(converter=whole)
    covariance: Any = eqx.field(default=None, converter=real)

    def __check_init__(self) -> None:
        check_whole("n_features", self.n_features, low=1)
        if self.covariance is not None:
            check_covariance("covariance", self.covariance, self.n_features)

    def __call__(self, key: PRNGKeyArray, n: int) -> Array:
        x = jax.random.normal(key, (n, self.n_features))
        return x if self.covariance is None else x @ jnp.linalg.cholesky(jnp.asarray(self.covariance, x.dtype)).T


class _EqualSlopes(eqx.Module):
    signal: float = eqx.field(converter=real)

    def __check_init__(self) -> None:
        check_real("signal", self.signal, low=0)

    def __call__(self, x: Array) -> Array:
        return self.signal * x.sum(axis=1) / x.shape[1] ** 0.5


def _unit_interval(key: PRNGKeyArray, n: int) -> Array:
    return jax.random.uniform(key, (n, 1))


def _sine(x: Array) -> Array:
    return jnp.sin(2 * jnp.pi * x[:, 0])


def _friedman1(x: Array) -> Array:
    check_whole("n_features", x.shape[1], low=5)
    return 10 * jnp.sin(jnp.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3] + 5 * x[:, 4]


def sine(n_train: int = 25, noise_sd: float = 0.3, n_test: int = 200) -> Simulated:
    """`y = sin(2 pi x) + noise` with `x` uniform on (0, 1), tested at the midpoints of `n_test` equal cells."""
    n_test = check_whole("n_test", n_test, low=1)
    return Simulated(_sine, _unit_interval, noise_sd, n_train, x_test=(np.arange(n_test) + 0.5) / n_test)


def linear(
    n_train: int = 50,
    n_features: int = 10,
    noise_sd: float = 1.0,
    signal: float = 1.0,
    n_test: int = 1000,
    covariance: Any = None,
) -> Simulated:
    """`y = x @ beta + noise` with Gaussian `x`, no intercept, and equal slopes such that `||beta|| = signal`."""
    return Simulated(_EqualSlopes(signal), _GaussianInputs(n_features, covariance), noise_sd, n_train, n_test=n_test)


def friedman1(n_train: int = 100, n_features: int = 10, noise_sd: float = 1.0, n_test: int = 1000) -> Simulated:
    """Friedman's first problem: `10 sin(pi x1 x2) + 20 (x3 - 1/2)^2 + 10 x4 + 5 x5`, with uniform inputs on (0, 1).

    Inputs past the fifth are irrelevant.
    """
    inputs = _UniformInputs(check_whole("n_features", n_features, low=5))
    return Simulated(_friedman1, inputs, noise_sd, n_train, n_test=n_test)
