"""Evaluates a fitted classifier on a grid of inputs, for the plots of `report.classes`."""

from typing import Any

import numpy as np

from jaxsl.base.categories import levels_by_column
from jaxsl.base.host import check_outputs
from jaxsl.data.checks import check_real
from jaxsl.data.reading import encode, read_features, read_vector
from jaxsl.data.row_order import check_same_rows
from jaxsl.decision.rule import conditional_risk
from jaxsl.report.canvas import Destination
from jaxsl.report.classes import Caption, plot_curves, plot_regions
from jaxsl.runtime.compiled import call_compiled
from jaxsl.runtime.precision import full_precision
from jaxsl.studies.fits.generalization import check_matches

_STEPS = 300


def regions(
    fit: Any, X: Any, y: Any, problem: Any, costs: tuple[Any, Any], limits: Any, path: Destination, ax: Any
) -> Any:
    if (X is None) != (y is None):
        raise ValueError("X and y go together: give both, or neither.")
    cases = None
    if X is not None:
        check_same_rows(X=X, y=y)
        x = read_features(X, like=fit.schema)[0]
        cases = x, encode(read_vector(y, "y", len(x)), fit.labels, "y")
    axes = _axes(fit, 2, limits, None if cases is None else cases[0])
    points = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2)
    if all(cost is None for cost in costs):
        fit = fit._deciding()
    else:
        check_outputs(fit.chosen_model(), "cost")
    risks: list[Any] = [
        None if proba is None else conditional_risk(proba, *costs).reshape(_STEPS, _STEPS, -1)
        for proba in (np.exp(fit._on_codes(points)), _truth(fit, problem, points))
    ]
    return plot_regions(axes, risks[0], risks[1], cases, _caption(fit, "decision regions"), path, ax)


def posteriors(fit: Any, problem: Any, limits: Any, path: Destination, ax: Any) -> Any:
    (x,) = _axes(fit, 1, limits)
    curves, truth = fit.predict_proba(x), _truth(fit, problem, x[:, None])
    return plot_curves(x, curves, truth, ("P(class | x)", "truth"), _caption(fit, "posteriors"), path, ax)


def densities(fit: Any, limits: Any, path: Destination, ax: Any) -> Any:
    (x,) = _axes(fit, 1, limits)
    names = "p(x | class)", "evidence p(x)"
    return plot_curves(x, fit.densities(x), fit.evidence(x), names, _caption(fit, "class densities"), path, ax)


def _axes(fit: Any, width: int, limits: Any, x: np.ndarray | None = None) -> list[np.ndarray]:
    categorical = len(levels_by_column(fit.chosen_model()))
    if fit.schema.width != width or categorical:
        raise ValueError(
            f"This plot needs a fit on {width} continuous input(s), and this one has {fit.schema.width}, of which "
            f"{categorical} are categorical. Fit again on the columns to show."
        )
    if limits is None:
        span = fit.extent.T if x is None else np.vstack([fit.extent.T, x])
        margin = np.where(np.ptp(span, axis=0) > 0, 0.1 * np.ptp(span, axis=0), 1)
        limits = np.column_stack([span.min(axis=0) - margin, span.max(axis=0) + margin])
    check_real("limits", limits, ndim=2)
    if np.size(limits) != 2 * width or not (np.diff(np.reshape(limits, (width, 2))) > 0).all():
        raise ValueError(f"limits must hold (low, high) for each of the {width} input(s), got {limits!r}.")
    return [np.linspace(low, high, _STEPS) for low, high in np.reshape(limits, (width, 2))]


def _truth(fit: Any, problem: Any, points: np.ndarray) -> np.ndarray | None:
    if problem is None:
        return None
    if not hasattr(problem, "posterior"):
        raise ValueError(f"problem must have a known posterior, as problems.fish() does; got {type(problem).__name__}.")
    check_matches(fit, problem)
    with full_precision():
        return np.array(call_compiled(type(problem).posterior, problem, points))


def _caption(fit: Any, subject: str) -> Caption:
    names = fit.schema.names or (("x",) if fit.schema.width == 1 else ("x1", "x2"))
    return Caption(f"{fit.model.name}: {subject}", names, fit.labels)
