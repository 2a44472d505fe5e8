"""Fits single replicates of a study again."""

import jax
import numpy as np
from jaxtyping import Array

from jaxsl.core.checks import check_whole
from jaxsl.core.precision import full_precision
from jaxsl.core.trees import call_compiled
from jaxsl.engine.job import replicate_key
from jaxsl.sources.base import Source
from jaxsl.studies.cells import Cells
from jaxsl.studies.design import Design
from jaxsl.studies.fitting import Plain
from jaxsl.studies.predictions import fit_chunk


def sample_fits(design: Design, case: int, model: int, count: int) -> np.ndarray:
    """The test predictions of the first `count` replicates of one cell, less those that the study leaves out."""
    source, test, _, models = design.cases[case]
    way = Plain(Cells([models[model]]), test.x, design.loss, design.dtype)
    numbers = np.arange(check_whole("count", count, low=1, high=1000))
    with full_precision():
        predictions, status = jax.device_get(call_compiled(_fit, way, source, np.int64(design.seed), numbers))
    return predictions[~design.excluded[status]]


def _fit(way: Plain, source: Source, seed: Array, numbers: Array) -> tuple[Array, Array]:
    outcome = fit_chunk(way, source, jax.vmap(replicate_key, (None, 0))(seed, numbers))[0]
    return outcome.predictions[:, 0], outcome.status[:, 0]
