"""Cross-validation in the pure layer: it composes with `jit`, `vmap` and `grad`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, UInt32

from jaxsl.core.arrays import TrainingSet, error_of, mean_loss
from jaxsl.core.compiled import call_compiled
from jaxsl.models import adopt
from jaxsl.models.base import Model
from jaxsl.models.estimator import following_predict
from jaxsl.models.traits import class_count
from jaxsl.solvers.status import Info, Status
from jaxsl.sources.folds import training_rows
from jaxsl.studies.selection.scores import has_both_classes
from jaxsl.studies.shared.losses import Score


def draw_folds(key: PRNGKeyArray, data: TrainingSet, count: int, stratify: bool, keep_copies: bool) -> Int[Array, " n"]:
    """Deal the rows of positive weight out in a random order. With `keep_copies`, equal rows go as one."""
    n = len(data.y)
    if count > n:
        raise ValueError(f"folds is {count}, but there are only {n} rows. Use fewer folds.")
    x, y, weights = jax.lax.stop_gradient(data)
    # Sorting by a keyed hash shuffles the rows, and brings copies together.
    content = jnp.column_stack([x, y.astype(x.dtype)]) if keep_copies else jnp.arange(n, dtype=jnp.int32)
    hashes, dead = _hash(key, content), weights <= 0
    order = jnp.lexsort([hashes, *[y] * stratify, dead])
    is_new = (hashes[order] != jnp.roll(hashes[order], 1)).at[0].set(False)
    return jnp.zeros(n, jnp.int32).at[order].set(jnp.cumsum(is_new, dtype=jnp.int32) % count)


def _hash(key: PRNGKeyArray, rows: Array) -> UInt32[Array, " n"]:
    rows = rows.astype(jnp.promote_types(rows.dtype, jnp.float32)) if rows.ndim > 1 else rows
    words = jax.lax.bitcast_convert_type(jnp.where(rows == 0, 0, rows), jnp.uint32).reshape(len(rows), -1)  # -0 is 0
    words = words ^ jax.random.bits(key, (1, words.shape[1]), jnp.uint32)
    for factor in 0x85EBCA6B, 0xC2B2AE35, 0x85EBCA6B:
        words = (words ^ (words >> 16)) * jnp.uint32(factor)
    return (words ^ (words >> 16)).sum(axis=1, dtype=jnp.uint32)


def fit_folds(
    model: Model,
    dtype: str,
    loss: Score,
    key: PRNGKeyArray,
    data: TrainingSet,
    trains: Bool[Array, "folds n"],
    held: Bool[Array, "folds n"],
) -> tuple[Float[Array, ""], PyTree, Info]:
    """The error as `cross_validate` defines it, NaN if a fit failed; and every fold's parameters and `Info`."""
    if model.is_classifier:
        class_count(model)  # raises if it is not given, as traced labels cannot tell
    if not model.heeds_weights:  # copies and weights make the folds' sizes traced, so padding cannot be avoided
        raise ValueError(
            f"Inner folds are padded with copies of rows at weight 0, which {model.name} might count twice. Make sure "
            "that such rows have no effect on it, and put `heeds_weights = True` in its class. Or use cross_validate, "
            "which needs no padding."
        )
    x, y, weights = data
    trains, held = trains & (weights > 0)[None], held & (weights > 0)[None]

    def fit(trains: Array, held: Array) -> tuple[Array, Any, Info]:
        rows, real = training_rows(trains, len(x))
        params, info = adopt.train(model, dtype, key, x[rows], y[rows], weights[rows] * real)
        scored, real = training_rows(held | ~held.any() & trains, len(x))
        output = adopt.apply(model, dtype, params, x[scored])
        broken = adopt.overflowed(output, loss.classifies).any() | ~trains.any()
        info = Info(Status.DIVERGED.where(broken, info.status), jnp.asarray(info.steps, jnp.int32))
        return error_of(loss, output, y[scored], weights[scored] * real), params, info

    errors, params, info = jax.vmap(fit)(trains, held)
    return mean_over_folds(errors, info.status, loss, data, held), params, info


def mean_over_folds(errors: Array, status: Any, loss: Score, data: TrainingSet, held: Bool[Array, "folds n"]) -> Array:
    weights, held = data.weights, held & (data.weights > 0)[None]
    errors = jnp.where(jnp.asarray(status) >= Status.SINGULAR.code, jnp.nan, errors)
    # A fold counts by the mean weight of its rows, and so not at all if it holds none out.
    fold_weights = jnp.where(held, (weights / weights.max())[None], 0).sum(axis=1) / jnp.maximum(held.sum(axis=1), 1)
    if loss.name == "auc":  # a resample may hold too few rows of a class for every fold to have one
        fold_weights *= has_both_classes(data.y[None], held)
    return mean_loss(errors, fold_weights.astype(errors.dtype))


def fit_folds_on_host(
    model: Model, dtype: str, loss: Score, key: PRNGKeyArray, data: TrainingSet, held: Bool[Array, "folds n"]
) -> tuple[Array, Any]:
    """The error of `fit_folds`, and the worst status, for a model that holds a scikit-learn estimator."""
    predictor = following_predict(model) if loss.name == "zero_one" else model
    arrays: Any = map(np.asarray, data)
    (x, y, weights), errors, statuses = arrays, [], []
    for scored in np.asarray(held) & (weights > 0):
        if not scored.any() or not (trains := ~scored & (weights > 0)).any():
            errors, statuses = [*errors, np.nan], [*statuses, 0]
            continue
        params, info = adopt.train(model, dtype, key, x[trains], y[trains], weights[trains])
        output = np.asarray(adopt.apply(predictor, dtype, params, x[scored]))
        places = np.maximum(np.cumsum(scored) - 1, 0)  # at the length of `y`, so that every fold shares a program
        errors.append(call_compiled(error_of, loss, output[places], y, weights * scored))
        statuses.append(np.asarray(info.status).item())
    return call_compiled(mean_over_folds, np.array(errors), np.array(statuses), loss, data, held), max(statuses)
