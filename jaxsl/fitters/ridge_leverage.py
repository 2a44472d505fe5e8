"""Leave-one-out for ridge from the fit to all rows: the left-out residual is `residual / (1 - leverage)`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, Float, Int

from jaxsl.fitters.base import Fits, Fitter, Survey
from jaxsl.fitters.shared_frame import Reference
from jaxsl.models.linear.base import LinearModel
from jaxsl.sources.folds import UNUSED, Splits

_LIMIT = 1e7
"""The most by which rounding may be magnified."""


class _Spectrum(NamedTuple):
    """Coordinates in which the Gram matrix G and the penalty are both diagonal, so that A = G + l2 * penalty is too."""

    rotation: Float[Any, "q k"]
    theta: Float[Any, "k cells"]
    inverse: Float[Any, "k cells"]
    """Of A."""
    sandwich: Float[Any, "k cells"]
    """G / A^2."""
    pull: Float[Any, "k cells"]
    """The columns times the weighted residuals, over A."""
    rss: Float[Any, " cells"]
    condition: Float[Any, " cells"]


class _ByLeverage(Fitter):
    name = "ridge_leverage"

    spectra: list[_Spectrum]
    order: Int[Any, " cells"]
    columns: Float[Any, "n q"]
    y: Float[Any, " n"]
    weights: Float[Any, " n"]
    rows: Int[Any, " folds"]
    y_centre: float
    total_weight: float

    def __call__(self, sets: Any) -> Fits:
        rows = self.rows[sets.folds]
        y, weight = self.y[rows][:, None], self.weights[rows][:, None]
        parts = [_leave_out(spectrum, self.columns[rows], y, weight) for spectrum in self.spectra]
        residual, rss, done = (jnp.concatenate(part, axis=1)[:, self.order] for part in zip(*parts, strict=True))
        rest = self.total_weight - weight
        done = (done & (self.total_weight <= _LIMIT * rest)).all(axis=1)
        predictions = (y - residual + self.y_centre)[..., None]
        return Fits(predictions, rss / rest, jnp.zeros(rss.shape, int), done, {"test_error": residual**2})


def _leave_out(spectrum: _Spectrum, columns: Array, y: Array, weight: Array) -> tuple[Array, Array, Array]:
    """Each row's residual without it, the other rows' sum of squares then, and whether both can be trusted."""
    u = columns @ spectrum.rotation
    room = 1 - weight * (u**2 @ spectrum.inverse)
    residual = (y - u @ spectrum.theta) / room
    step = weight * residual  # by Sherman and Morrison, theta moves by -step * u / A
    whole = spectrum.rss[None] + 2 * step * (u @ spectrum.pull) + step**2 * (u**2 @ spectrum.sandwich)
    rss = whole - step * residual
    return residual, rss, (spectrum.condition[None] <= _LIMIT * room) & (whole <= _LIMIT * rss)


def by_leverage(cells: Sequence[LinearModel], survey: Survey, splits: Splits) -> Fitter | None:
    """For cells that differ in one number `l2` and in the width of a nested basis."""
    l2 = np.array([cell.l2 for cell in cells], float)
    one_each = splits.held.shape[1] == 1 and ((splits.owners != UNUSED) == (survey.weights > 0)).all()
    if not one_each or (cells[0].standardize and l2.any()):  # the spreads, and so the penalty, depend on the fold
        return None
    widths = np.array([cell.n_coefficients(survey.x.shape[1]) for cell in cells])
    model = cells[int(np.argmax(widths))]
    if not 0 < widths.min() <= widths.max() <= 4 * survey.n_train:
        return None
    reference = Reference(model, survey._replace(x_test=survey.x[:1]))
    centre = np.average(survey.y, weights=survey.weights) * (model.intercept and not model.penalize_intercept)
    rows = np.column_stack([reference.columns, survey.y - centre])
    if not (np.isfinite(rows).all() and np.isfinite(reference.to_user).all()):
        return None
    rows *= np.sqrt(survey.weights)[:, None]
    triangle: Any = np.linalg.qr(rows, mode="r")

    spectra, order = [], []
    for width in np.unique(widths):
        left = np.flatnonzero(widths == width)
        left = left[np.argsort(l2[left])]
        while len(left):
            if (spectrum := _spectrum(triangle, reference.to_user[:, :width], l2[left])) is None:
                return None
            served, left = np.split(left, [len(spectrum.rss)])
            spectra.append(spectrum)
            order.extend(served)
    arrays = np.argsort(order), reference.columns, survey.y - centre, survey.weights, splits.held[:, 0]
    return _ByLeverage(spectra, *arrays, float(centre), float(survey.weights.sum()))


def _spectrum(triangle: np.ndarray, root: np.ndarray, l2: np.ndarray) -> _Spectrum | None:
    """For as many of the ascending `l2` as one factorisation serves. `triangle` is the R factor of `[design | y]`."""
    width = root.shape[1]
    design, y = triangle[:, :width], triangle[:, -1]
    factor = np.linalg.qr(np.vstack([design, np.sqrt(l2[0]) * root]), mode="r")
    if not np.diagonal(factor).all():
        return None
    with np.errstate(all="ignore"):
        mix = scipy.linalg.solve_triangular(factor, np.eye(width))
        condition = np.linalg.norm(np.linalg.norm(factor, axis=0)[:, None] * mix)
    if not condition <= _LIMIT / 10:
        return None
    _, values, vectors = np.linalg.svd(root @ mix, full_matrices=False)
    # A small singular value is known only to within the rounding of the largest, which a large l2 would expose.
    l2 = l2[np.sqrt(l2 - l2[0]) * values[0] <= _LIMIT / 100]
    rotation = mix @ vectors.T
    turned = design @ rotation
    inverse = 1 / (1 + (values[:, None] * np.sqrt(l2 - l2[0])) ** 2)
    theta = inverse * (turned.T @ y)[:, None]
    residuals = y[:, None] - turned @ theta
    return _Spectrum(
        np.pad(rotation, ((0, triangle.shape[1] - 1 - width), (0, 0))),
        theta,
        inverse,
        inverse**2 * (turned**2).sum(axis=0)[:, None],
        inverse * (turned.T @ residuals),
        (residuals**2).sum(axis=0),
        np.full(len(l2), condition),
    )
