"""Opens and merges saved results."""

import dataclasses
import os
import warnings
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxsl.core.copies import Copies
from jaxsl.core.precision import full_precision
from jaxsl.engine.job import root_key
from jaxsl.engine.record import Record, combine, warn_if_partly_checked
from jaxsl.files import storage
from jaxsl.models import adopt
from jaxsl.solvers.status import Status
from jaxsl.studies.estimation.result import EstimatorStudy
from jaxsl.studies.fits.result import Fit
from jaxsl.studies.selection.result import CrossValidation
from jaxsl.studies.shared.result import GridResult
from jaxsl.studies.simulate import Simulation
from jaxsl.studies.variance.result import Study
from jaxsl.studies.variance.variance_split import VarianceSplit

_RESULTS: dict[str, Any] = {
    "bias_variance": Study,
    "cross_validate": CrossValidation,
    "estimator_study": EstimatorStudy,
    "simulate": Simulation,
    "variance_sources": VarianceSplit,
}


def load(path: storage.FilePath, model: Any = None) -> Any:
    """Open a saved study, checkpoint or fit. Nothing in the file is executed.

    Args:
        model: A file cannot hold your own functions or classes. To predict with a fit that uses some, give the
            model again. Any other model is refused.
    """
    content = storage.read(path)
    if isinstance(content, Record):
        return _RESULTS[content.kind](content)
    fit = dataclasses.replace(content, status=Status(content.status))
    return fit if model is None else _with_model(fit, Copies().of(adopt.as_model(model)))


def merge(parts: Iterable[Any]) -> Any:
    """The result of all the shards of one study, given as results or as the paths of their files.

    Parts that overlap, or that differ in any setting, are refused.
    """
    if isinstance(parts, str | os.PathLike) or not (parts := list(parts)):
        raise ValueError("parts must be a list of results or paths, with at least one entry.")
    names = [f"part {i}" if isinstance(part, GridResult) else str(part) for i, part in enumerate(parts)]
    records = [part._record if isinstance(part, GridResult) else storage.read(part) for part in parts]
    for name, record in zip(names, records, strict=True):
        if not isinstance(record, Record):
            raise ValueError(f"{name} holds a fit. Only the shards of a study can be merged.")
    record = combine(records, names)
    warn_if_partly_checked(records, stacklevel=2)
    if len(record.shares) < record.shares[0].shards:
        warnings.warn(record.notes()[0], stacklevel=2)
    return _RESULTS[record.kind](record)


def _with_model(fit: Fit, model: Any) -> Fit:
    x = fit._example_inputs()
    y = np.zeros(len(x), float if fit.labels is None else np.int32)
    with full_precision():
        model = model.bind(fit.schema, x, None if fit.labels is None else len(fit.labels), fit.dtype)
        shapes = jax.eval_shape(lambda *data: adopt.train(model, fit.dtype, root_key(0), *data)[0], x, y, x[:, 0])
    structure, leaves = jax.tree.structure(shapes), jax.tree.leaves(fit.params)
    if structure.num_leaves != len(leaves):
        raise ValueError("model is not the one that was fitted: its parameters have another structure.")
    given = dataclasses.replace(fit, model=model, params=jax.tree.unflatten(structure, leaves))._identified()
    if found := fit.identity.differences(given.identity):
        raise ValueError(
            f"model is not the one that was fitted (the saved value against this one's): {'; '.join(found[:4])}. The "
            "saved parameters belong to that model alone. Give it as it was, or fit the new one."
        )
    if caveat := fit.identity.caveat(given.identity):
        warnings.warn(caveat, stacklevel=3)
    return given
