"""A study's view of its source: checked, with its test points drawn, and sampled a chunk at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from jaxsl.core.memory import check_room, explain_memory
from jaxsl.core.trees import call_small, shape_of
from jaxsl.engine.job import NO_REPLICATE, replicate_key, streams
from jaxsl.models.base import training_arrays
from jaxsl.models.probabilities import check_probabilities
from jaxsl.sources.base import RowSource, Source, TestSet, TrainingSet

_REFERENCE_ROWS = 2048


def check_source(source: Any) -> Source:
    if not isinstance(source, Source):
        raise ValueError(
            f"source must be a Source, such as problems.sine() or Resampled(X, y), got {type(source).__name__}."
        )
    source.check()
    return source


@contextmanager
def explain_tracing() -> Iterator[None]:
    try:
        with explain_memory():
            yield
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise ValueError(
            "A function that you supplied needs concrete values, but JAX runs it on traced ones. Use jax.numpy in "
            "place of numpy, and jnp.where in place of if. Float fields are traced; mark one static to avoid that."
        ) from error


def draw(source: Source, key: PRNGKeyArray) -> TrainingSet:
    """The training set of the replicate with this key."""
    return sample(source, *streams(key)[:2])


def sample(source: Source, input_key: PRNGKeyArray, label_key: PRNGKeyArray) -> TrainingSet:
    result = source.sample(input_key, label_key)
    if not isinstance(result, tuple) or len(result) != 3:
        raise ValueError(f"{type(source).__name__}.sample must return (x, y, weights). weights may be None.")
    try:
        x, y, weights = training_arrays(*result)
    except ValueError as error:
        raise ValueError(f"In what {type(source).__name__}.sample returns, {error}") from None
    # Without the barrier, XLA computes the truth again within each of its uses.
    x, y = jax.lax.optimization_barrier((x, y))
    return TrainingSet(x, y, weights)


def training_shape(source: Source) -> tuple[int, int]:
    """Rows and columns of a training set."""
    n, d = shape_of(_first_draw, source).x.shape
    check_room("A training set", n, d, "Use fewer rows or columns.")
    return n, d


def _first_draw(source: Source) -> TrainingSet:
    return draw(source, replicate_key(0, 0))


def counts_of(rows: Int[Array, "sets n"], n_rows: int) -> Int[Array, "sets pool"]:
    """How often each row was drawn. One flat scatter is twice as fast as a batched one."""
    size = len(rows) * n_rows
    places = rows + jnp.arange(0, size, n_rows, dtype=jnp.int32 if size < 2**31 else jnp.int64)[:, None]
    counts = jnp.zeros(size, jnp.int32).at[jax.lax.optimization_barrier(places).reshape(-1)]
    return counts.add(1, mode="promise_in_bounds", wrap_negative_indices=False).reshape(len(rows), -1)


def survey(source: Source, seed: int) -> tuple[TestSet, TrainingSet, int]:
    """In NumPy: the test set with every field filled in, rows like the training rows, and the training size."""
    key, test_key, *training_keys = call_small(_survey_keys, np.int64(seed))
    if isinstance(source, RowSource):
        return _checked(source, source.test_set(key)), source.pool, source.size
    n = training_shape(source)[0]
    test, rows = jax.device_get(call_small(_survey, source, test_key, training_keys, n))
    if not all(np.isfinite(column).all() for column in rows):
        raise ValueError("The source draws training data that are not finite. Check its functions on all their inputs.")
    return _checked(source, test), rows, n


def _survey_keys(seed: Array) -> tuple[PRNGKeyArray, ...]:
    """Apart from the survey, so that they are compiled once for all sources."""
    test_key, rows_key = jax.random.split(key := replicate_key(seed, NO_REPLICATE))
    return key, test_key, *jax.vmap(streams)(jax.random.split(rows_key, _REFERENCE_ROWS))[:2]


def _survey(source: Source, test_key: PRNGKeyArray, keys: list[PRNGKeyArray], n: int) -> tuple[TestSet, TrainingSet]:
    """The rows are as many for any `n` up to their number, so that what is computed from them compiles once."""
    sets = jax.vmap(lambda *keys: sample(source, *keys))(*(stream[: -(-_REFERENCE_ROWS // n)] for stream in keys))
    test = source.test_set(test_key)
    if not isinstance(test, TestSet):
        raise ValueError(f"{type(source).__name__}.test_set must return a jaxsl.TestSet, got {type(test).__name__}.")
    return test, jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:])[: max(n, _REFERENCE_ROWS)], sets)


def _checked(source: Source, test: TestSet) -> TestSet:
    x, target = np.asarray(test.x, float).reshape(len(test.x), -1), np.asarray(test.target, float)
    noise = np.asarray(0.0 if test.noise is None else test.noise, float)
    shape = (len(x),) if source.classes is None else (len(x), len(source.classes))
    if target.shape != shape or noise.shape not in ((), (len(x),)):
        raise ValueError(
            f"{type(source).__name__}.test_set must give a target of shape {shape} and one noise variance per point, "
            f"got {target.shape} and {noise.shape}."
        )
    unknown_noise = test.noise is None and source.classes is None and not test.observed
    if unknown_noise:
        raise ValueError(f"{type(source).__name__}.test_set must give the noise variance, or set observed=True.")
    noise = np.broadcast_to(noise, len(x))
    if not (np.isfinite(target).all() and np.isfinite(noise).all()):
        point = x[np.argmin(np.isfinite(target.reshape(len(x), -1)).all(axis=1) & np.isfinite(noise))]
        raise ValueError(f"The source's truth or noise is not finite at the test point {point.tolist()}.")
    if source.classes is not None:
        check_probabilities("The source's test target", target)
    weights = np.ones(len(x)) if test.weights is None else np.asarray(test.weights, float)
    return TestSet(x, target, noise, bool(test.random), bool(test.observed), weights, bool(test.out_of_bag))
