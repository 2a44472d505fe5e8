"""Simulations with a known truth."""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxsl.base.source import Offers, Source, TestSet
from jaxsl.data.arrays import TrainingSet, check_shape, per_row
from jaxsl.data.checks import check_real, check_whole, real, whole
from jaxsl.data.reading import read_features
from jaxsl.runtime.draws import labels_at
from jaxsl.runtime.precision import floating
from jaxsl.runtime.pytrees import is_traced, replace

Inputs = Callable[[PRNGKeyArray, int], Any] | Float[Any, "n d"]


def _points(name: str) -> Callable[[Any], Any]:
    """A field converter that checks an array of inputs, and lets anything else through."""

    def convert(value: Any) -> Any:
        if value is None or callable(value) or is_traced(value):
            return value
        x, schema = read_features(value, name)
        schema.refuse_text()
        return x

    return convert


class Design(Source):
    """Where the inputs come from: a function that draws them, or a fixed array."""

    inputs: eqx.AbstractVar[Inputs]
    n_train: eqx.AbstractVar[int | None]
    x_test: eqx.AbstractVar[Any]
    n_test: eqx.AbstractVar[int | None]

    def __check_init__(self) -> None:
        if self.n_test is not None:
            check_whole("n_test", self.n_test, low=1)
            if self.x_test is not None or not callable(self.inputs):
                raise ValueError("n_test would have no effect, because the test points are fixed. Leave it out.")
        if self.n_train is not None:
            check_whole("n_train", self.n_train, low=1)
            if not callable(self.inputs) and self.n_train != len(self.inputs):
                raise ValueError(
                    f"n_train is {self.n_train}, but the fixed design has {len(self.inputs)} rows. "
                    "Leave n_train out, or give inputs as a function (key, n)."
                )

    def sample(self, input_key: PRNGKeyArray, label_key: PRNGKeyArray) -> TrainingSet:
        return self.sample_with_noise(input_key, lambda n, dtype: self.draw_label_noise(label_key, n, dtype))

    def sample_with_noise(self, input_key: PRNGKeyArray, noise: Callable[[int, Any], Array]) -> TrainingSet:
        """`noise(n, dtype)` takes the place of `draw_label_noise`."""
        x = self._training_inputs(input_key)
        return TrainingSet(x, self._labels_at(x, noise(len(x), x.dtype)), jnp.ones(len(x), x.dtype))

    @abc.abstractmethod
    def draw_label_noise(self, key: PRNGKeyArray, n: int, dtype: Any) -> Array:
        """All that is random in `n` labels, once their inputs are known."""

    @abc.abstractmethod
    def _labels_at(self, x: Array, noise: Array) -> Array: ...

    def _training_inputs(self, key: PRNGKeyArray) -> Float[Array, "n d"]:
        if callable(self.inputs) and self.n_train is None:
            raise ValueError("n_train is needed when inputs is a function. Set it, or sweep it in the grid.")
        return self._draw(key, self.n_train)

    def _test_inputs(self, key: PRNGKeyArray) -> tuple[Float[Array, "points d"], bool]:
        if self.x_test is not None:
            return floating(self.x_test).reshape(len(self.x_test), -1), False
        return self._draw(key, self.n_test or 1000), callable(self.inputs)

    def _draw(self, key: PRNGKeyArray, n: Any) -> Float[Array, "n d"]:
        x = floating(self.inputs(key, n) if callable(self.inputs) else self.inputs)
        x = x[:, None] if x.ndim == 1 else x
        rows = n if callable(self.inputs) else None
        check_shape(x, (rows, None), f"inputs(key, n) must return shape (n, d) with n = {n}")
        return x


class RelativeNoise(eqx.Module):
    """A constant noise level that follows the source's other fields."""

    @abc.abstractmethod
    def sd(self, source: "Simulated") -> Any: ...


def no_errors(key: PRNGKeyArray, n: int) -> Array:
    return jnp.zeros(n)


class Simulated(Design):
    """Regression data `y = truth(x) + noise_sd * errors(key, n)`. Write the functions with `jax.numpy`.

    Args:
        truth: Maps `(n, d)` inputs to their `(n,)` true means.
        inputs: `inputs(key, n)` draws an `(n, d)` array. An array itself is a fixed design.
        noise_sd: A number, or a function of the inputs like `truth`.
        n_train: Rows per training set.
        x_test: The test points. By default `n_test` (1,000) are drawn once; a fixed design uses its own rows.
        errors: `errors(key, n)` draws noise of mean 0 and variance 1. Gaussian by default.

    >>> import jaxsl as sl
    >>> line = sl.Simulated(lambda x: 2 * x[:, 0], inputs=[0.0, 1.0, 2.0], noise_sd=0.0)
    >>> sl.replay(line, 0).y.tolist()
    [0.0, 2.0, 4.0]
    """

    truth: Callable[[Array], Any]
    inputs: Inputs = eqx.field(converter=_points("inputs"))
    noise_sd: float | Callable[[Array], Any] | RelativeNoise = eqx.field(converter=real)
    n_train: int | None = eqx.field(default=None, converter=whole)
    x_test: Any = eqx.field(default=None, converter=_points("x_test"))
    errors: Callable[[PRNGKeyArray, int], Any] | None = None
    n_test: int | None = eqx.field(default=None, converter=whole)

    def __check_init__(self) -> None:
        if not callable(self.truth):
            raise ValueError(f"truth must be a function of the (n, d) inputs, got {self.truth!r}.")
        if not callable(self.noise_sd) and not isinstance(self.noise_sd, RelativeNoise):
            check_real("noise_sd", self.noise_sd, low=0)

    def draw_label_noise(self, key: PRNGKeyArray, n: int, dtype: Any) -> Array:
        return jax.random.normal(key, (n,), dtype) if self.errors is None else self.errors(key, n)

    def _labels_at(self, x: Array, noise: Array) -> Array:
        # A truth that calls the C library, as `sin` does, would keep the noise from being vectorised if they fused.
        truth = jax.lax.optimization_barrier(_per_row("truth", self.truth(x), x))
        return truth + self._spread(x) * _per_row("errors", noise, x)

    def test_set(self, key: PRNGKeyArray) -> TestSet:
        x, random = self._test_inputs(key)
        return TestSet(x, _per_row("truth", self.truth(x), x), self._spread(x) ** 2, random)

    def __jaxsl_offers__(self) -> Offers:
        offers = Offers()
        if not callable(self.inputs):
            offers = offers.but(fixed_design=lambda: replace(self, x_test=None).test_set(jax.random.key(0)))
        # The noise of a subclass that draws its own labels could not be switched off, and would be counted twice.
        methods = "sample", "sample_with_noise", "draw_label_noise"
        if any(getattr(type(self), name) is not getattr(Simulated, name) for name in methods):
            return offers
        return offers.but(noise_sd=lambda: _noise_sd(self), without_noise=lambda: replace(self, errors=no_errors))

    def _spread(self, x: Array) -> Float[Array, " n"]:
        if callable(self.noise_sd):
            return _per_row("noise_sd", self.noise_sd(x), x)
        return jnp.full(len(x), _noise_sd(self), x.dtype)


def _noise_sd(source: Simulated) -> Any:
    """A number, or a function of the inputs."""
    return source.noise_sd.sd(source) if isinstance(source.noise_sd, RelativeNoise) else source.noise_sd


class SimulatedClasses(Design):
    """Classification data with labels `0..K-1` drawn from `proba(x)`, which maps `(n, d)` inputs to `(n, K)`.

    The other arguments are as for `Simulated`.

    >>> import jax.numpy as jnp, jaxsl as sl
    >>> coin = sl.SimulatedClasses(lambda x: jnp.hstack([1 - x, x]), inputs=[0.0, 1.0, 1.0])
    >>> sl.replay(coin, 0).y.tolist()
    [0, 1, 1]
    """

    proba: Callable[[Array], Any]
    inputs: Inputs = eqx.field(converter=_points("inputs"))
    n_train: int | None = eqx.field(default=None, converter=whole)
    x_test: Any = eqx.field(default=None, converter=_points("x_test"))
    n_test: int | None = eqx.field(default=None, converter=whole)

    def __check_init__(self) -> None:
        if not callable(self.proba):
            raise ValueError(f"proba must be a function of the (n, d) inputs, got {self.proba!r}.")

    @property
    def classes(self) -> tuple[int, ...]:
        return tuple(range(jax.eval_shape(lambda: self.posterior(self._draw(jax.random.key(0), 2))).shape[1]))

    def posterior(self, x: Float[Array, "n d"]) -> Float[Array, "n K"]:
        """The true class probabilities."""
        proba = jnp.asarray(self.proba(x), x.dtype)
        requirement = f"proba must return shape ({len(x)}, K) with one column per class"
        check_shape(proba, (len(x), None), requirement)
        if proba.shape[1] < 2:
            raise ValueError(f"{requirement}, got {proba.shape}.")
        return proba

    def draw_label_noise(self, key: PRNGKeyArray, n: int, dtype: Any) -> Array:
        return jax.random.uniform(key, (n,), dtype)

    def _labels_at(self, x: Array, noise: Array) -> Array:
        return labels_at(noise, self.posterior(x))

    def test_set(self, key: PRNGKeyArray) -> TestSet:
        x, random = self._test_inputs(key)
        return TestSet(x, self.posterior(x), random=random)


def _per_row(name: str, values: Any, x: Array) -> Float[Array, " n"]:
    return per_row(values, len(x), f"{name} must return one value per row, shape ({len(x)},)").astype(x.dtype)
