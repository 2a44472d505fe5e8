"""Gives models of different sizes one shape, so that they share a program and still give their own numbers.

Rows are padded at weight 0, and columns with zeros. Where a model's numbers depend on the true size, as SGD's order
and a network's first weights do, it is given that size as a traced field. A model whose numbers cannot be kept is not
padded, and compiles once for each size.
"""

import dataclasses
from collections.abc import Hashable
from typing import Any

import numpy as np

from jaxsl.core.trees import replace, runs_on_host, signature
from jaxsl.core.users_code import is_builtin, library_name, users_code
from jaxsl.fitters.base import Survey
from jaxsl.models import traits
from jaxsl.models.bagging import Bagging
from jaxsl.models.base import Model
from jaxsl.models.composite import Composite
from jaxsl.models.kernel_ridge import KernelRidge
from jaxsl.models.linear.base import LinearModel
from jaxsl.models.linear.bases import Basis
from jaxsl.models.linear.padded_bases import SIZE_FIELDS, padded_basis, padded_inputs
from jaxsl.models.mlp import MLP, PaddedMLP
from jaxsl.models.neighbours import NearestNeighbors
from jaxsl.models.pipeline import Pipeline
from jaxsl.models.tree import Tree
from jaxsl.solvers.descent import SGD, GradientDescent, PaddedSGD


def takes_padded_rows(model: Any, n_rows: int, padded_rows: int) -> bool:
    if n_rows < traits.least_rows(model) or runs_on_host(model):
        return False
    if type(model) is Bagging and model._halves_rows and n_rows > 1:
        n_rows, padded_rows = n_rows // 2, padded_rows // 2
    if isinstance(model, Composite) and is_builtin(type(model)):
        return all(takes_padded_rows(part, n_rows, padded_rows) for part in model.parts)
    solver = getattr(model, "solver", None)
    known_solver = solver is None or type(solver) is GradientDescent
    if not (known_solver or (type(solver) is SGD and PaddedSGD.keeps_order(solver, padded_rows))):
        return False
    if not is_builtin(type(model)):  # the default of a user's model says nothing of its `init`, which sees the rows
        declared = any("heeds_weights" in vars(cls) for cls in type(model).__mro__ if not is_builtin(cls))
        return declared and model.heeds_weights
    # A user's basis, activation or kernel might mix the rows, as a batch normalisation does.
    return model.heeds_weights and not users_code(
        [getattr(model, name, None) for name in ("basis", "activation", "kernel")]
    )


def takes_padded_columns(model: Any) -> bool:
    if not is_builtin(type(model)) or isinstance(model, Pipeline):
        return False
    if isinstance(model, Composite):
        return all(map(takes_padded_columns, model.parts))
    if (solver := getattr(model, "solver", None)) is not None:
        if type(solver) not in (GradientDescent, SGD):
            return False
        # Some optimisers depend on the number of parameters, or add noise to them.
        if solver.optimizer is not None and library_name(solver.optimizer) not in ("optax.sgd", "optax.adam"):
            return False
    if isinstance(model, LinearModel):
        known_basis = model.basis is None or (type(model.basis) in SIZE_FIELDS and not users_code(model.basis))
        return known_basis and np.ndim(model.l2) == 0
    if isinstance(model, KernelRidge):
        return not callable(model.kernel)
    return isinstance(model, MLP | NearestNeighbors) or (isinstance(model, Tree) and model.max_features is None)


def basis_size(model: Any) -> int | None:
    """The `degree` or `count` of the model's basis, if that can be padded."""
    if not isinstance(model, LinearModel) or model.basis is None or not takes_padded_columns(model):
        return None
    return getattr(model.basis, SIZE_FIELDS[type(model.basis)])


def without_basis_size(model: Any) -> Hashable:
    """Equal for models that one program serves, once their bases are padded."""
    if basis_size(model) is None:
        return signature(model)
    return signature(replace(model, basis=replace(model.basis, **{SIZE_FIELDS[type(model.basis)]: 1})))


def padded(model: Any, survey: Survey, size: int | None = None) -> Model:
    """The model for the survey's padded training sets, and with its basis padded to this `degree` or `count`."""
    if isinstance(model, Composite) and is_builtin(type(model)) and (survey.padded_rows or survey.unpadded_inputs):
        if type(model) is Bagging and model._halves_rows:
            survey = survey._replace(n_train=max(survey.n_train // 2, 1))
        return model.with_parts(tuple(padded(part, survey) for part in model.parts))
    if isinstance(model, LinearModel) and (size is not None or survey.unpadded_inputs):
        model = replace(model, basis=_padded_basis(model, survey, basis_size(model) if size is None else size))
    if isinstance(model, MLP) and survey.unpadded_inputs:
        model = PaddedMLP(**_fields(model), n_inputs=np.int32(survey.unpadded_inputs))
    if survey.padded_rows and type(solver := getattr(model, "solver", None)) is SGD:
        model = traits.with_solver(model, PaddedSGD(**_fields(solver), n_rows=np.int32(survey.n_train)))
    return model


def _padded_basis(model: LinearModel, survey: Survey, size: int | None) -> Basis:
    width = survey.x.shape[1]
    n_inputs = survey.unpadded_inputs or width
    if size is not None:
        return padded_basis(model.basis, size, n_inputs, width)
    # With more inputs than rows, other solvers are used. So those with fewer gain nothing from being padded past that.
    is_narrow = n_inputs + model.intercept <= survey.n_rows
    return padded_inputs(n_inputs, kept=min(width, survey.n_rows) if is_narrow else width)


def _fields(module: Any) -> dict[str, Any]:
    return {field.name: getattr(module, field.name) for field in dataclasses.fields(module)}
