"""Fits single replicates of a study again."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jaxsl.core.checks import check_seed, check_whole
from jaxsl.core.precision import check_dtype, full_precision, refuse_tracers
from jaxsl.core.trees import call_compiled
from jaxsl.engine.job import NO_REPLICATE, replicate_key, streams
from jaxsl.sources.base import RowSource, Source
from jaxsl.studies.fits.fit import fit_checked
from jaxsl.studies.fits.result import Fit
from jaxsl.studies.shared.blocks import Plain
from jaxsl.studies.shared.cells import Cells
from jaxsl.studies.shared.sampling import check_source, draw, explain_tracing, training_shape
from jaxsl.studies.variance.design import Design
from jaxsl.studies.variance.predictions import fit_chunk


def sample_fits(design: Design, case: int, model: int, count: int) -> np.ndarray:
    """The test predictions of the first `count` replicates of one cell, less those that the study leaves out."""
    source, test, _, models, _ = design.cases[case]
    way = Plain(Cells([models[model]]), test.x, design.loss, design.dtype)
    numbers = np.arange(check_whole("count", count, low=1, high=1000))
    with full_precision():
        predictions, status = jax.device_get(call_compiled(_fit, way, source, np.int64(design.seed), numbers))
    return predictions[~design.excluded[status]]


def _fit(way: Plain, source: Source, seed: Array, numbers: Array) -> tuple[Array, Array]:
    outcome = fit_chunk(way, source, jax.vmap(replicate_key, (None, 0))(seed, numbers))[0]
    return outcome.predictions[:, 0], outcome.status[:, 0]


class Replicate(NamedTuple):
    """One replicate, computed again."""

    x: np.ndarray
    y: np.ndarray
    """For a classifier, class numbers."""
    weights: np.ndarray
    rows: np.ndarray | None
    """For resampled data, the row numbers that were drawn."""
    key: Any
    """The key that the learner, or the statistic, was given."""
    fit: Fit | None


def replay(source: Any, replicate: int, model: Any = None, *, seed: int = 0, dtype: str = "float64") -> Replicate:
    """The training set of any replicate of any study with this source and seed, and a model's fit to it.

    The fit is returned whatever its status. `Study.replay` finds the source and the model of a cell for you.
    """
    refuse_tracers(source, model, seed)
    number = check_whole("replicate", replicate, high=NO_REPLICATE - 1)
    seed, dtype, source = check_seed(seed), check_dtype(dtype), check_source(source)
    with full_precision(), explain_tracing():
        if model is not None:
            (case,) = Design(model, source, None, None, dtype, seed).cases
            source, model = case.source, case.models[0]
        training_shape(source)  # refuses a training set that is too large to draw
        key = replicate_key(seed, number)
        data, (input_key, _, learner_key) = jax.device_get(call_compiled(draw, source, key)), streams(key)
        rows = np.array(source.rows(input_key)) if isinstance(source, RowSource) else None
        schema = source.schema(data.x.shape[1])
        fit = None if model is None else fit_checked(model, learner_key, data, schema, source.classes, dtype)
    return Replicate(data.x, data.y, data.weights, rows, learner_key, fit)
