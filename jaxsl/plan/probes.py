"""Calls a user's functions as a study or a fit does, to take their fingerprints.

A probe's first argument is the number of an example. It is traced in every driver call, and run only for a file.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsl.base import checked
from jaxsl.base.basis import as_basis
from jaxsl.base.composite import holds
from jaxsl.base.fitter import Survey, host_fitters
from jaxsl.base.host import HostModel
from jaxsl.base.model import Model
from jaxsl.base.source import Source
from jaxsl.base.training_sets import DrawnSets
from jaxsl.data.arrays import TrainingSet
from jaxsl.engine.job import replicate_key, streams
from jaxsl.files.settings import holds_code
from jaxsl.plan.row_by_row import check_row_by_row
from jaxsl.plan.sampling import draw
from jaxsl.runtime.compiled import call_compiled
from jaxsl.runtime.fingerprints import Fingerprint
from jaxsl.runtime.pytrees import runs_on_host, signature
from jaxsl.runtime.users_code import is_builtin, users_code

_KEPT_POINTS = 64
_STRIDE = 7919  # a prime, so that an example's rows are spread over the data


def fingerprints(name: str, cells: Sequence[Any], take: Callable[[list[str], Any], Any]) -> list[Any]:
    """For each cell, `take(names, cell)`, or `None` if it has no user's code. Cells of one program share theirs."""
    found: dict[Hashable, Fingerprint | None] = {}
    signatures = list(map(signature, cells))
    for key, cell in zip(signatures, cells, strict=True):
        if key not in found:
            found[key] = take(names, cell) if (names := users_code(cell, name)) else None
    return [found[key] for key in signatures]


def keys_of(found: Sequence[Fingerprint | None]) -> tuple[Hashable, ...]:
    """For a job's `users_code`."""
    return tuple(fingerprint.key for fingerprint in dict.fromkeys(found) if fingerprint is not None)


def of_sources(sources: Sequence[Source]) -> list[Fingerprint | None]:
    return fingerprints("source", sources, lambda names, source: Fingerprint.of(names, _sample, source))


def of_models(
    models: Sequence[Model], survey: Survey, source: Source | None = None, seed: int = 0
) -> list[Fingerprint | None]:
    """For bound models. The training sets are the survey's folds, or else those that `source` gives under `seed`."""
    examples = TrainingSet(survey.x, survey.y, survey.weights), survey.n_train, survey.x_test

    def take(names: list[str], model: Any) -> Fingerprint | None:
        if runs_on_host(model):
            found = _of_estimator(model, survey, source, seed)
        elif names == ["model.basis"] and is_builtin(type(model)):  # far quicker to trace than the whole fit
            found = Fingerprint.of(names, _columns, model.basis, *examples)
        else:
            found = Fingerprint.of(names, _fit, model, survey.dtype, *examples)
        rows = np.arange(survey.n_train) * _STRIDE % len(survey.y)
        check_row_by_row(model, survey.dtype, TrainingSet(*(np.asarray(column)[rows] for column in examples[0])))
        return found

    return fingerprints("model", models, take)


def _of_estimator(model: Model, survey: Survey, source: Source | None, seed: int) -> Fingerprint | None:
    """Of a user's own estimator, or one that holds a user's function. It cannot be traced, so its outputs decide."""
    if not holds(model, _runs_users_code):
        return None
    x_test = survey.x_test[:_KEPT_POINTS] if survey.splits else survey.x_test
    (fitter,) = host_fitters([model], survey._replace(splits=None, x_test=x_test, extra=None))

    def output(number: int) -> Any:
        key, data = replicate_key(seed, number), training_set(survey, source, seed, number)
        return fitter(DrawnSets(*jax.tree.map(lambda array: array[None], (streams(key)[2], data)))).predictions

    return Fingerprint(f"model ({model.name})", None, output)


def training_set(survey: Survey, source: Any, seed: int, number: int) -> TrainingSet:
    """That of a fold or a replicate. An estimator may rely on the order of its rows, so it is fitted to no others."""
    if survey.splits is None:
        return jax.device_get(call_compiled(draw, source, replicate_key(seed, number)))
    rows = np.flatnonzero(survey.splits.trains(number % len(survey.splits.layout)))
    return TrainingSet(survey.x[rows], survey.y[rows], survey.weights[rows])


def _runs_users_code(part: Model) -> bool:
    if isinstance(part, HostModel):
        return holds_code(part.estimator)
    return not runs_on_host(part) and bool(users_code(part))


def of_loss(loss: Any, y: Any, n_classes: int | None) -> Fingerprint | None:
    """If it is a user's function."""
    if not users_code(loss):
        return None
    y = np.asarray(y)[:_KEPT_POINTS]
    output = np.cos(y + 1.0) if n_classes is None else np.log(np.full((len(y), n_classes), 1 / n_classes))
    return Fingerprint.of(["loss"], _losses, loss, output, y)


def _losses(number: Array, loss: Any, output: Array, y: Array) -> Array:
    return loss(output - number, y)


def refuse_changes(before: Sequence[Any], now: Sequence[Any], event: str, remedy: str) -> None:
    """For work that is done later than the result that it belongs to."""
    for old, new in dict.fromkeys(zip(before, now, strict=False)):
        if old and new and not old.same_program(new):
            raise ValueError(
                f"{new.name} computes something else than when {event}: a value that it reads has changed. "
                f"Restore that value, or {remedy}."
            )


def _example_rows(number: Any, rows: TrainingSet, n: int) -> TrainingSet:
    """`n` of the rows, others for each example."""
    places = (number * n + jnp.arange(n)) * _STRIDE % len(rows.y)
    return TrainingSet(*(jnp.asarray(column)[places] for column in rows))


def _sample(number: Array, source: Source) -> Any:
    key = replicate_key(0, number)
    return draw(source, key), source.test_set(key)


def _columns(number: Array, basis: Any, rows: TrainingSet, n: int, x_test: Array) -> Any:
    basis, (x, _, weights) = as_basis(basis), _example_rows(number, rows, n)
    drawn = basis.draw(replicate_key(0, number), x)
    states = drawn, basis.condition(drawn, x, weights, shift=True)
    return [(basis.columns(state, x), basis.columns(state, x_test), basis.conversion(state)) for state in states]


def _fit(number: Array, model: Model, dtype: str, rows: TrainingSet, n: int, x_test: Array) -> Any:
    params, info = checked.train(model, dtype, streams(replicate_key(0, number))[2], *_example_rows(number, rows, n))
    return checked.apply(model, dtype, params, x_test), jax.lax.convert_element_type(info.status, jnp.int32)
