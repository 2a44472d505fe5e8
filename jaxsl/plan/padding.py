"""Gives the cells of a grid over sizes one shape, so that they share a program and still give their own numbers.

Rows are padded at weight 0, and columns with zeros. Where a model's numbers depend on the true size, as SGD's order
and a network's first weights do, it is given that size as a traced field. A model whose numbers cannot be kept is not
padded, and compiles once for each size.

Padding makes a small cell cost as much as the largest that it shares a shape with, and saves compiling a program for
it. So sizes are sorted into buckets: a short run has one, a longer run several, and in a very long one every size is
compiled for itself.
"""

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeGuard, TypeVar

import jax
import numpy as np

from jaxsl.base.composite import Composite
from jaxsl.base.fitter import Survey
from jaxsl.base.model import Model, n_coefficients_of, tags_of
from jaxsl.base.tags import PaddedShape
from jaxsl.runtime.pytrees import grouped, replace, runs_on_host, signature
from jaxsl.runtime.users_code import is_builtin, library_name, users_code
from jaxsl.solvers.descent import SGD, Descent, GradientDescent, PaddedSGD


def takes_padded_rows(model: Model, n_rows: int, padded_rows: int) -> bool:
    if n_rows < tags_of(model).least_rows or runs_on_host(model):
        return False
    if _is_known_composite(model):
        rows = model.rows_for_parts(n_rows), model.rows_for_parts(padded_rows)
        return all(takes_padded_rows(part, *rows) for part in model.parts)
    solver = getattr(model, "solver", None)
    known_solver = solver is None or type(solver) is GradientDescent
    if not (known_solver or (type(solver) is SGD and PaddedSGD.keeps_order(solver, padded_rows))):
        return False
    if not is_builtin(type(model)):  # the default of a user's model says nothing of its `init`, which sees the rows
        declared = any("heeds_weights" in vars(cls) for cls in type(model).__mro__ if not is_builtin(cls))
        return declared and model.heeds_weights
    return model.heeds_weights and not _computes_with_users_code(model)


def takes_padded_columns(model: Model) -> bool:
    if not is_builtin(type(model)) or not tags_of(model).padding.columns:
        return False
    if isinstance(model, Composite):
        return all(map(takes_padded_columns, model.parts))
    if (solver := getattr(model, "solver", None)) is not None:
        if type(solver) not in (GradientDescent, SGD):
            return False
        # Some optimisers depend on the number of parameters, or add noise to them.
        if solver.optimizer is not None and library_name(solver.optimizer) not in ("optax.sgd", "optax.adam"):
            return False
    return not _computes_with_users_code(model)


def _is_known_composite(model: Model) -> TypeGuard[Composite]:
    return isinstance(model, Composite) and is_builtin(type(model))


def _computes_with_users_code(model: Model) -> bool:
    """A user's basis, activation or kernel might mix the rows, as a batch normalisation does. An optimiser cannot."""
    return bool(users_code([value for name, value in vars(model).items() if name != "solver"]))


def size_to_pad(model: Model) -> int | None:
    """The value of the model's `Padding.size_field`, such as a polynomial's degree, if that can be padded."""
    size_field = None if isinstance(model, Composite) else tags_of(model).padding.size_field
    return operator.attrgetter(size_field)(model) if size_field and takes_padded_columns(model) else None


def signature_once_padded(model: Model) -> Hashable:
    """Equal for models that one program serves, once their size fields are padded."""
    if size_to_pad(model) is None:
        return signature(model)
    path = f".{tags_of(model).padding.size_field}"
    return signature(jax.tree.map_with_path(lambda at, leaf: 1 if jax.tree_util.keystr(at) == path else leaf, model))


def padded(model: Model, survey: Survey, size: int | None = None) -> Model:
    """The model for the survey's padded training sets, and with its size field padded to `size`."""
    if _is_known_composite(model) and (survey.padded_rows or survey.unpadded_inputs):
        survey = survey._replace(n_train=model.rows_for_parts(survey.n_train))
        return model.with_parts(tuple(padded(part, survey) for part in model.parts))
    if (size is not None or survey.unpadded_inputs) and (adapt := tags_of(model).padding.adapt):
        model = adapt(model, PaddedShape(survey.n_rows, survey.x.shape[1], survey.unpadded_inputs, size))
    if survey.padded_rows and type(solver := getattr(model, "solver", None)) is SGD:
        model = replace(model, solver=PaddedSGD(**vars(solver), n_rows=np.int32(survey.n_train)))
    return model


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


def seconds_per_row(model: Model, n_inputs: int) -> float:
    """A rough cost of one row in one fit on a CPU, drawing included. It decides only how much to pad."""
    if isinstance(model, Composite):
        return model.fits_per_part() * sum(seconds_per_row(part, n_inputs) for part in model.parts)
    solver = getattr(model, "solver", None)
    if work_per_row := tags_of(model).padding.work_per_row:
        nanoseconds = work_per_row(model, n_inputs)
    else:
        nanoseconds = (n_coefficients_of(model, n_inputs) or n_inputs + 1) * (
            1 if isinstance(solver, Descent) else 1000
        )
    steps = solver.limit if isinstance(solver, Descent) else 1
    return 1e-9 * (nanoseconds * steps + 20 * (n_inputs + 1))


def padded_by_bucket(models: Sequence[Model], survey: Survey) -> list[Model]:
    """Each model for the survey's training sets, with its basis padded as far as saves time."""
    sizes, padded_sizes = list(map(size_to_pad, models)), dict[int, int]()
    if len(set(sizes) - {None}) > 1 and survey.extra != "coefficients":
        for family in grouped(map(signature_once_padded, models), most=len(models)):
            padded_sizes |= _padded_sizes(models, [i for i in family if sizes[i] is not None], survey)
    return [padded(model, survey, padded_sizes.get(i)) for i, model in enumerate(models)]


def _padded_sizes(models: Sequence[Any], family: list[int], survey: Survey) -> dict[int, int]:
    """For the models, by index, that share a bucket with another size."""
    by_size: dict[Any, list[int]] = {}
    for i in family:
        by_size.setdefault(size_to_pad(models[i]), []).append(i)
    rows = survey.replicates * survey.n_rows
    seconds = {size: rows * seconds_per_row(models[same[0]], survey.x.shape[1]) for size, same in by_size.items()}

    def may_join(size: int, largest: int) -> bool:
        return (seconds[largest] - seconds[size]) * len(by_size[size]) < SECONDS_TO_COMPILE

    shared = [bucket for bucket in buckets(sorted(by_size, reverse=True), may_join) if len(bucket) > 1]
    return {i: bucket[0] for bucket in shared for size in bucket for i in by_size[size]}
