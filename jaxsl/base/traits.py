"""What jaxsl asks of a model beyond its contract. Most models need say none of it.

To answer, a model defines a method of the same name, less the first argument. Otherwise the default here applies.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from jaxtyping import PyTree

from jaxsl.data.reading import new_level
from jaxsl.data.schema import Schema
from jaxsl.runtime.lazy import optax
from jaxsl.runtime.pytrees import own_method, replace
from jaxsl.runtime.users_code import is_builtin
from jaxsl.solvers.descent import GradientDescent


def _unless_the_model_says(default: Callable[..., Any]) -> Any:
    @functools.wraps(default)
    def ask(model: Any, *args: Any) -> Any:
        return (own_method(model, default.__name__) or functools.partial(default, model))(*args)

    return ask


def n_coefficients(model: Any, n_inputs: int) -> int | None:
    """That of `Model`, even if the model has a hyperparameter of the same name."""
    return own_method(model, "n_coefficients")(n_inputs)


def complexity(model: Any) -> float | None:
    """That of `Model`, even if the model has a hyperparameter of the same name."""
    return own_method(model, "complexity")()


@_unless_the_model_says
def least_rows(model: Any) -> int:
    """`train` raises an error for a shorter training set. Such a set is not padded, which would hide its length."""
    return 1


@_unless_the_model_says
def categorical_columns(model: Any, schema: Schema) -> tuple[int, ...]:
    """The input columns that may hold text."""
    return ()


@_unless_the_model_says
def names_columns(model: Any) -> bool:
    """Whether its settings refer to particular input columns, so that it cannot be fitted to a subset of them."""
    return False


@_unless_the_model_says
def levels_by_column(model: Any) -> dict[int, tuple[float, ...]]:
    """For each categorical column of a bound model, the numbers that stand for its categories."""
    return {}


@_unless_the_model_says
def check_categories(model: Any, x: np.ndarray, name: str, schema: Schema) -> None:
    """Raise if `x` holds a category outside the model's levels. In the pure layer, that gives NaN."""
    for column, levels in levels_by_column(model).items():
        unknown = ~np.isin(x[:, column], levels) & ~np.isnan(x[:, column])
        if seen := schema.levels[column]:  # further codes stand for text that only its type or a test set has
            unknown |= x[:, column] >= len(seen)
        if unknown.any():
            value, text = x[row := np.argmax(unknown), column].item(), schema.texts(column)
            shown = (text[int(value)], row, schema.levels[column]) if text else (value, row, levels)
            raise new_level(f"{name} ({schema.label(column)})", *shown)


@_unless_the_model_says
def takes_gaps(model: Any) -> bool:
    """Whether its inputs may hold NaN."""
    return False


@_unless_the_model_says
def takes_groups(model: Any) -> bool:
    """Whether it divides its training rows into folds. Its `train` then takes each row's group as `groups`."""
    return False


@_unless_the_model_says
def ignores_dtype(model: Any) -> bool:
    """Whether it computes in the precision of its data. Then float32 needs no trial beside float64."""
    return False


@_unless_the_model_says
def coefficient_names(model: Any, inputs: Schema) -> tuple[str, ...] | None:
    """What each entry of a bound model's `coef` multiplies. `None` if only their positions are known."""
    return tuple(map(inputs.name, range(inputs.width)))


@_unless_the_model_says
def estimates(model: Any, params: PyTree, x: Any, y: Any, weights: Any) -> dict[str, Any]:
    """In the pure layer: `coef`, and `coef_stderr` if it has them. By default, those of `describe`."""
    return {name: v for name, v in model.describe(params, x, y, weights).items() if name in ("coef", "coef_stderr")}


@_unless_the_model_says
def used_degrees_of_freedom(model: Any, n_coefficients: Any) -> Any:
    """If its intervals are Student's t, the rows that a fit of so many slopes uses up. `None` if they are Wald's."""
    return None


@_unless_the_model_says
def why_no_stderr(model: Any) -> str | None:
    """If its settings rule out standard errors for the coefficients, the reason."""
    return None


@_unless_the_model_says
def why_not_linear_in_y(model: Any) -> str | None:
    """`None` if its predictions are `H @ y`, for an `H` that depends only on the inputs, the weights and the key."""
    if getattr(model, "linear_in_y", False):
        return None
    if is_builtin(type(model)):
        return "what it fits depends on y in other ways"
    return "it does not declare `linear_in_y = True`"


@_unless_the_model_says
def check_labels(model: Any, labels: tuple[Any, ...] | None) -> None:
    """Raise if the model was declared for other classes than these."""


@_unless_the_model_says
def check_width(model: Any, n_inputs: int) -> None:
    """Raise if the model cannot take so many inputs. A study asks before it draws any data."""


@_unless_the_model_says
def for_weights(model: Any, weights: Any) -> Any:
    """The model to fit to rows with weights like these, or with any if `None`. Raises if they do not suit it."""
    return model


@_unless_the_model_says
def check_training_set(model: Any, n_rows: int, total_weight: float, y: Any) -> None:
    """Raise if the model cannot be fitted to so many rows, of at most this total weight, with labels like these."""


@_unless_the_model_says
def default_loss(model: Any) -> str | None:
    """The name of the loss that it is scored by, if that is not the usual one for its task."""
    return None


def common_default_loss(models: Iterable[Any]) -> str | None:
    names = set(map(default_loss, models))
    return names.pop() if len(names) == 1 else None


@_unless_the_model_says
def describers(model: Any) -> list[Callable[..., dict[str, Any]]]:
    """Functions like `describe` whose results, merged in order, are its result. A driver compiles each by itself.

    The model is concrete, so one that would give nothing new for it can be left out, and is then not compiled.
    """
    return [type(model).describe]


@_unless_the_model_says
def settled(model: Any, params: PyTree) -> tuple[Any, PyTree, dict[str, Any]] | None:
    """For a model that chooses among others: the one chosen, its parameters, and more attributes of the `Fit`."""
    return None


@_unless_the_model_says
def with_classes(model: Any, n_classes: int | None) -> Any:
    return replace(model, n_classes=n_classes)


@_unless_the_model_says
def with_solver(model: Any, solver: Any) -> Any:
    return replace(model, solver=solver)


def solver(model: Any) -> Any:
    """What the default `train` minimises with: the field `solver`, or else L-BFGS."""
    return getattr(model, "solver", None) or _default_solver()


@functools.cache
def _default_solver() -> GradientDescent:
    """Always the same object, because a new optimiser would compile again."""
    return GradientDescent(optimizer=optax.lbfgs(), max_steps=500)


def class_count(model: Any) -> int:
    """A classifier's `n_classes`, which drivers fill in."""
    if (count := getattr(model, "n_classes", None)) is None:
        raise ValueError(f"In the pure layer, give the number of classes: {model.name}(n_classes=...).")
    return count
