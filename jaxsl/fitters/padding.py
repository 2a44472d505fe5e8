"""Gives models of different sizes one shape, so that they share a program and still give their own numbers.

Rows are padded at weight 0, and columns with zeros. Where a model's numbers depend on the true size, as SGD's order
and a network's first weights do, it is given that size as a traced field. A model whose numbers cannot be kept is not
padded, and compiles once for each size.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxsl.core.stacks import grouped
from jaxsl.core.trees import replace, signature
from jaxsl.core.users_code import is_builtin, library_name
from jaxsl.fitters.base import Survey
from jaxsl.models import traits
from jaxsl.models.base import Model
from jaxsl.models.composite import Composite
from jaxsl.models.linear.base import LinearModel
from jaxsl.models.linear.bases import Basis, as_basis
from jaxsl.models.linear.padded_bases import SIZE_FIELDS, padded_basis, padded_inputs
from jaxsl.models.mlp import MLP, PaddedMLP
from jaxsl.solvers.descent import SGD, Descent, GradientDescent, PaddedSGD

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
        return traits.least_rows(model) * sum(seconds_per_row(part, n_inputs) for part in model.parts)
    width = traits.n_coefficients(model, n_inputs) or (n_inputs + 1) * (
        max(model.widths, default=1) if type(model) is MLP else 1
    )
    if isinstance(solver := getattr(model, "solver", None), Descent):
        nanoseconds = width * solver.limit
    elif not is_builtin(type(model)):
        nanoseconds = 1000 * width
    else:
        slow = model.is_classifier or as_basis(getattr(model, "basis", None)).is_random
        nanoseconds = width**2 * (3 if slow else 0.3)
    return 1e-9 * (nanoseconds + 20 * (n_inputs + 1))


def takes_padded_rows(model: Any, n_rows: int, padded_rows: int) -> bool:
    if n_rows < traits.least_rows(model):
        return False
    if isinstance(model, Composite) and is_builtin(type(model)):
        return all(takes_padded_rows(part, n_rows, padded_rows) for part in model.parts)
    solver = getattr(model, "solver", None)
    known_solver = solver is None or type(solver) is GradientDescent
    if not (known_solver or (type(solver) is SGD and PaddedSGD.keeps_order(solver, padded_rows))):
        return False
    own = getattr(model, "inner", model) if is_builtin(type(model)) else model
    if not is_builtin(type(own)):  # the default of a user's model says nothing of its `init`, which sees the rows
        return (
            any("heeds_weights" in vars(cls) for cls in type(own).__mro__ if not is_builtin(cls))
            and model.heeds_weights
        )
    basis = getattr(model, "basis", None)
    return model.heeds_weights and (not isinstance(basis, Basis) or is_builtin(type(basis)))


def takes_padded_columns(model: Any) -> bool:
    if not is_builtin(type(model)):
        return False
    if isinstance(model, Composite):
        return not hasattr(model, "columns") and all(map(takes_padded_columns, model.parts))
    if (solver := getattr(model, "solver", None)) is not None:
        if type(solver) not in (GradientDescent, SGD):
            return False
        # Some optimisers depend on the number of parameters, or add noise to them.
        if solver.optimizer is not None and library_name(solver.optimizer) not in ("optax.sgd", "optax.adam"):
            return False
    if isinstance(model, LinearModel):
        return np.ndim(model.l2) == 0 and (model.basis is None or type(model.basis) in SIZE_FIELDS)
    return isinstance(model, MLP)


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
    return padded_inputs(
        n_inputs, kept=min(width, survey.n_rows) if n_inputs + model.intercept <= survey.n_rows else width
    )


def padded_by_bucket(models: Sequence[Model], survey: Survey) -> list[Model]:
    """Each model for the survey's training sets, with its basis padded as far as saves time."""
    sizes, padded_sizes = list(map(basis_size, models)), dict[int, int]()
    if len(set(sizes) - {None}) > 1:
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


def _fields(module: Any) -> dict[str, Any]:
    return {field.name: getattr(module, field.name) for field in dataclasses.fields(module)}
