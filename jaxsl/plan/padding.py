"""Gives the cells of a grid over sizes one shape, so that they share a program and still give their own numbers.

Rows are padded at weight 0, and columns with zeros. Where a model's numbers depend on the true size, as SGD's order
and a network's first weights do, it is given that size as a traced field. A model whose numbers cannot be kept is not
padded, and compiles once for each size.

Padding makes a small cell cost as much as the largest that it shares a shape with, and saves compiling a program for
it. So sizes are sorted into buckets: a short run has one, a longer run several, and in a very long one every size is
compiled for itself.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxsl.base import traits
from jaxsl.base.basis import Basis, as_basis
from jaxsl.base.classifier import EitherTask
from jaxsl.base.composite import Composite
from jaxsl.base.fitter import Survey
from jaxsl.base.model import Model
from jaxsl.learners.compose.bagging import Bagging
from jaxsl.learners.compose.pipeline import Pipeline
from jaxsl.learners.kernel.model import KernelRidge
from jaxsl.learners.linear.model import LinearModel
from jaxsl.learners.linear.padded_bases import SIZE_FIELDS, padded_basis, padded_inputs
from jaxsl.learners.mlp.model import MLP, PaddedMLP
from jaxsl.learners.neighbors.model import NearestNeighbors
from jaxsl.learners.tree.model import Tree
from jaxsl.runtime.pytrees import grouped, replace, runs_on_host, signature
from jaxsl.runtime.users_code import is_builtin, library_name, users_code
from jaxsl.solvers.descent import SGD, Descent, GradientDescent, PaddedSGD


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


Member = TypeVar("Member")

SECONDS_TO_COMPILE = 2.0
"""About what one more program costs. Padding may waste this much for each that it saves."""


def buckets(largest_first: Sequence[Member], may_join: Callable[[Member, Member], bool]) -> Iterator[list[Member]]:
    """Each bucket starts with its largest member, and holds those that `may_join(member, largest)`."""
    waiting = list(largest_first)
    while waiting:
        largest, *others = waiting
        joins = [may_join(member, largest) for member in others]
        yield [largest, *(member for member, join in zip(others, joins, strict=True) if join)]
        waiting = [member for member, join in zip(others, joins, strict=True) if not join]


def seconds_per_row(model: Any, n_inputs: int) -> float:
    """A rough cost of one row in one fit on a CPU, drawing included. It decides only how much to pad."""
    if isinstance(model, Composite):
        return getattr(model, "folds", getattr(model, "members", 1)) * sum(
            seconds_per_row(part, n_inputs) for part in model.parts
        )
    units = max(model.widths, default=1) if type(model) is MLP else 1
    width = traits.n_coefficients(model, n_inputs) or (n_inputs + 1) * units
    if isinstance(solver := getattr(model, "solver", None), Descent):
        nanoseconds = width * solver.limit
    elif not is_builtin(type(model)) or isinstance(model, EitherTask | KernelRidge):
        nanoseconds = 1000 * width
    else:
        slow = model.is_classifier or as_basis(getattr(model, "basis", None)).varies_by_fit
        nanoseconds = width**2 * (3 if slow else 0.3)
    return 1e-9 * (nanoseconds + 20 * (n_inputs + 1))


def padded_by_bucket(models: Sequence[Model], survey: Survey) -> list[Model]:
    """Each model for the survey's training sets, with its basis padded as far as saves time."""
    sizes, padded_sizes = list(map(basis_size, models)), dict[int, int]()
    if len(set(sizes) - {None}) > 1 and survey.extra != "coefficients":
        for family in grouped(map(without_basis_size, models), most=len(models)):
            padded_sizes |= _padded_sizes(models, [i for i in family if sizes[i] is not None], survey)
    return [padded(model, survey, padded_sizes.get(i)) for i, model in enumerate(models)]


def _padded_sizes(models: Sequence[Any], family: list[int], survey: Survey) -> dict[int, int]:
    """For the models, by index, that share a bucket with another size."""
    by_size: dict[Any, list[int]] = {}
    for i in family:
        by_size.setdefault(basis_size(models[i]), []).append(i)
    rows = survey.replicates * survey.n_rows
    seconds = {size: rows * seconds_per_row(models[same[0]], survey.x.shape[1]) for size, same in by_size.items()}

    def may_join(size: int, largest: int) -> bool:
        return (seconds[largest] - seconds[size]) * len(by_size[size]) < SECONDS_TO_COMPILE

    shared = [bucket for bucket in buckets(sorted(by_size, reverse=True), may_join) if len(bucket) > 1]
    return {i: bucket[0] for bucket in shared for size in bucket for i in by_size[size]}
