"""What a study of an estimator estimates: each cell's coefficients, with their names and true values."""

from typing import Any, NamedTuple

import numpy as np

from jaxsl.base import checked
from jaxsl.base.composite import estimates_of, last_model
from jaxsl.base.model import Model, coefficients_of, tags_of
from jaxsl.base.source import offers_of
from jaxsl.data.reading import read_numbers
from jaxsl.engine.job import root_key
from jaxsl.plan import probes
from jaxsl.plan.cells import Cell
from jaxsl.plan.planner import Plan
from jaxsl.runtime.compiled import shape_of
from jaxsl.runtime.pytrees import alike, runs_on_host
from jaxsl.runtime.users_code import is_builtin
from jaxsl.sources.problems import true_coefficients
from jaxsl.studies.fits.summary import NAIVE_NOTE


class Targets(NamedTuple):
    truths: list[np.ndarray]
    """For each source, padded with NaN to the widest cell."""
    widths: list[list[int]]
    """By source, and then by model."""
    names: list[str]
    notes: list[str]
    """On the models' intervals."""

    @staticmethod
    def of(plan: Plan, truth: Any) -> "Targets":
        widths = [_widths(cells) for cells in plan.cells]
        if not (widest := max(map(max, widths))):
            raise ValueError("The model has no coefficient but its intercept. Give it a larger basis.")
        given = None if truth is None else _checked(truth, widest, plan)
        truths = []
        for cells, own in zip(plan.cells, widths, strict=True):
            values = (_default_truth(cells, own) if given is None else given)[:widest]
            truths.append(np.pad(values, (0, widest - len(values)), constant_values=np.nan))
        cells = [cell for cells in plan.cells for cell in cells]
        names = [_names(cell) or () for cell in cells]
        longest = max(names, key=len)
        agree = len(longest) == widest and all(own == longest[: len(own)] for own in names)
        return Targets(truths, widths, list(longest if agree else map(str, range(widest))), _notes(cells))

    def settings(self) -> dict[str, Any]:
        """What the result needs of them, as JSON."""
        truth = [values[~np.isnan(values)].tolist() for values in self.truths]
        return {"truth": truth, "widths": self.widths, "coefficients": self.names, "interval_notes": self.notes}


def _widths(cells: list[Cell]) -> list[int]:
    widths, survey = [0] * len(cells), cells[0].survey
    data = tuple(column[: survey.n_train] for column in (survey.x, survey.y, survey.weights))
    for same in alike([cell.model for cell in cells]):
        model = cells[same[0]].model
        if is_builtin(type(model)) and (known_shape := coefficients_of(model).shape):
            shape = known_shape(survey.x.shape[1])
        elif runs_on_host(model):
            shape = np.shape(_coef(model, *probes.training_set(survey, cells[0].source, cells[0].seed, 0)))
        else:
            shape = np.shape(shape_of(_coef, model, *data))
        if len(shape) != 1:
            raise ValueError(
                f"estimator_study needs a model with one row of coefficients, and {model.name} has "
                f"{'one for each class' if len(shape) > 1 else 'none'}. For its predictions, use bias_variance."
            )
        for i in same:
            widths[i] = shape[0]
    return widths


def _coef(model: Model, *data: Any) -> Any:
    return estimates_of(model, checked.train(model, "float64", root_key(0), *data)[0], *data).get("coef")


def _names(cell: Cell) -> tuple[str, ...] | None:
    return coefficients_of(cell.model).names(cell.source.schema(cell.survey.x.shape[1]))


def _checked(truth: Any, widest: int, plan: Plan) -> np.ndarray:
    values = read_numbers(np.atleast_1d(truth), "truth")
    n_inputs = max(cell.survey.x.shape[1] for cell in plan.first_cells)
    if len(values) not in (widest, max(widest, n_inputs)):
        raise ValueError(
            f"truth has {len(values)} value(s), but the model has {widest} coefficient(s). Give one for each, and none "
            "for the intercept."
        )
    return values


def _default_truth(cells: list[Cell], widths: list[int]) -> np.ndarray:
    source = cells[0].source
    if (truth := true_coefficients(source)) is None:
        raise ValueError("This source has no known coefficients. Give their true values as truth=[...].")
    inputs = tuple(map(source.schema(len(truth)).name, range(len(truth))))
    for cell, width in zip(cells, widths, strict=True):
        models_counts = tags_of(cell.model).default_loss == "poisson"
        other_link = models_counts != offers_of(source).poisson_counts and not runs_on_host(cell.model)
        if _names(cell) != inputs[:width] or width > len(truth) or coefficients_of(cell.model).rescaled or other_link:
            raise ValueError(
                f"The coefficients of this {cell.model.name} do not estimate those of the problem: they are for other "
                "columns, or on another scale. Give their true values as truth=[...]."
            )
    return np.asarray(truth, float)


def _notes(cells: list[Cell]) -> list[str]:
    notes = []
    for model in (last_model(cell.model) for cell in cells):
        if reason := coefficients_of(model).why_no_stderr:
            notes.append(f"Where {model.name} has no coverage, that is because {reason}.")
        elif coefficients_of(model).selected:
            notes.append(f"For {model.name}, coverage counts only the fits that chose the column. {NAIVE_NOTE}")
    return list(dict.fromkeys(notes))
