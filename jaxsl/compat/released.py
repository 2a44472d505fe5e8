"""Members that models and bases had in a released jaxsl. Programs may still call them, and jaxsl itself does not.

A model that defines one of the methods of `models/traits.py` is still asked. Fast paths now come from
`fitters/table.py`, so the hooks that offered them offer none, and one that a user defines is not called.
"""

import inspect
from collections.abc import Sequence
from typing import Any

from jaxsl.core.trees import replace
from jaxsl.models import traits
from jaxsl.solvers.descent import with_limit


def unless_a_field(member: Any) -> Any:
    """Decorates a method or a property that gives way to a user's field of the same name.

    Otherwise the field would take the method as its default value, or could not be set at all.
    """
    return _UnlessAField(member)


class _UnlessAField:
    def __init__(self, member: Any) -> None:
        self.member, self.name = member, getattr(member, "fget", member).__name__

    def __get__(self, instance: Any, owner: type) -> Any:
        if instance is None and self.name in inspect.get_annotations(owner):
            raise AttributeError(self.name)
        return self.member.__get__(instance, owner)


class ReleasedModel:
    weights_repeat_rows = False

    @unless_a_field
    @property
    def descent(self) -> Any:
        return traits.field_solver(self)

    @unless_a_field
    @property
    def classes_count(self) -> int:
        return traits.class_count(self)

    @unless_a_field
    def with_solver(self, solver: Any) -> Any:
        return replace(self, solver=solver)

    @unless_a_field
    def with_limit(self, limit: int) -> Any:
        """This model with another `max_steps` or `max_epochs`."""
        return traits.with_solver(self, with_limit(traits.solver(self), limit))

    @unless_a_field
    def with_classes(self, n_classes: int | None) -> Any:
        return replace(self, n_classes=n_classes)

    @unless_a_field
    def complexity(self) -> float | None:
        return traits.complexity.__wrapped__(self)

    @unless_a_field
    def check_categories(self, x: Any, name: str, schema: Any) -> None:
        traits.check_categories.__wrapped__(self, x, name, schema)

    @unless_a_field
    def settled(self, params: Any) -> Any:
        return None

    @unless_a_field
    def categorical_columns(self, schema: Any) -> tuple[int, ...]:
        return ()

    @unless_a_field
    def levels_by_column(self) -> dict[int, tuple[float, ...]]:
        return {}

    @unless_a_field
    def check_labels(self, labels: Any) -> None:
        return None

    @unless_a_field
    def n_coefficients(self, n_inputs: int) -> int | None:
        return None

    @unless_a_field
    def family(self) -> Any:
        return self

    @unless_a_field
    def shared_by_shortcuts(self) -> Any:
        return None

    @unless_a_field
    def shortcuts(self, cells: Sequence[Any], setting: Any) -> list[Any]:
        return []

    @unless_a_field
    def fold_scorer(self, cells: Sequence[Any], setting: Any, splits: Any, predict: bool) -> Any:
        return None

    @unless_a_field
    def subset_scorer(self, subsets: Any, setting: Any, splits: Any, predict: bool) -> Any:
        return None


class ReleasedBasis:
    @unless_a_field
    def family(self) -> Any:
        return self
