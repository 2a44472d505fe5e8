"""Decides which sizes of a grid are padded to one shape: a bucket.

Padding makes a small cell cost as much as the largest of its bucket, and saves compiling a program for it. So a short
run has one bucket, a longer one several, and in a very long one every size is compiled for itself.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from jaxsl.core.stacks import grouped
from jaxsl.core.users_code import is_builtin
from jaxsl.fitters.base import Survey
from jaxsl.fitters.padding import basis_size, padded, without_basis_size
from jaxsl.models import traits
from jaxsl.models.base import Model
from jaxsl.models.composite import Composite
from jaxsl.models.kernel_ridge import KernelRidge
from jaxsl.models.linear.bases import as_basis
from jaxsl.models.mlp import MLP
from jaxsl.models.task import EitherTask
from jaxsl.solvers.descent import Descent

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
