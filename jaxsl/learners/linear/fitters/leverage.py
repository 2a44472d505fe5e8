"""Leave-one-out for ridge from the fit to all rows: the left-out residual is `residual / (1 - leverage)`.

With `A = X'WX + l2 P'P`, a row's leverage is `w x' A^-1 x`. One decomposition makes `A` diagonal for every `l2`.

It applies when each fold holds out one row, and the cells differ in `l2` and a polynomial's degree. It does not apply
to a penalty with `standardize`, where the spreads depend on the fold. It declines a row whose leverage is so near 1
that the division would magnify rounding too much.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxsl.base.fitter import Fits, Fitter, Survey
from jaxsl.base.training_sets import UNUSED, Splits
from jaxsl.learners.linear.fitters.shared_frame import Reference, triangular_factor, true_width
from jaxsl.learners.linear.model import LinearModel

_MAX_CONDITION = 1e7
"""The most by which rounding may be magnified."""


class _Spectrum(NamedTuple):
    """Some cells of one degree, in coordinates where the Gram matrix G and the penalty, and so A, are diagonal."""

    rotation: Float[Any, "q k"]
    theta: Float[Any, "k cells"]
    inverse: Float[Any, "k cells"]
    """The diagonal of A^-1."""
    sandwich: Float[Any, "k cells"]
    """The diagonal of A^-1 G A^-1."""
    correlation: Float[Any, "k cells"]
    """A^-1 X'W times the residuals, which is 0 without a penalty."""
    rss: Float[Any, " cells"]
    condition: Float[Any, " cells"]


class RidgeLeverage(Fitter):
    name = "ridge_leverage"

    spectra: list[_Spectrum]
    place_of_cell: Int[Any, " cells"]
    """Among the cells of all the spectra in turn."""
    columns: Float[Any, "n q"]
    y: Float[Any, " n"]
    weights: Float[Any, " n"]
    row_of_fold: Int[Any, " folds"]
    y_centre: float
    total_weight: float

    def __call__(self, sets: Any) -> Fits:
        rows = self.row_of_fold[sets.folds]
        y, weight = self.y[rows][:, None], self.weights[rows][:, None]
        parts = [_leave_out(spectrum, self.columns[rows], y, weight) for spectrum in self.spectra]
        residual, rss, trusted = (jnp.hstack(part)[:, self.place_of_cell] for part in zip(*parts, strict=True))
        train_weight = self.total_weight - weight
        accepted = (trusted & (self.total_weight <= _MAX_CONDITION * train_weight)).all(axis=1)
        predictions = (y - residual + self.y_centre)[..., None]
        return Fits(predictions, rss / train_weight, jnp.zeros(rss.shape, int), accepted, {"test_error": residual**2})


def _leave_out(spectrum: _Spectrum, columns: Array, y: Array, weight: Array) -> tuple[Array, Array, Array]:
    """Each row's residual without it, the other rows' sum of squares then, and whether both can be trusted."""
    u = columns @ spectrum.rotation
    leverage = weight * (u**2 @ spectrum.inverse)
    residual = (y - u @ spectrum.theta) / (1 - leverage)
    step = weight * residual  # by Sherman and Morrison, theta moves by -step * u / A
    all_rows = spectrum.rss[None] + 2 * step * (u @ spectrum.correlation) + step**2 * (u**2 @ spectrum.sandwich)
    rss = all_rows - step * residual
    return (
        residual,
        rss,
        (spectrum.condition[None] <= _MAX_CONDITION * (1 - leverage)) & (all_rows <= _MAX_CONDITION * rss),
    )


def leverage_fitter(models: Sequence[LinearModel], survey: Survey, splits: Splits) -> Fitter | None:
    l2 = np.array([one.l2 for one in models], float)
    one_each = splits.held.shape[1] == 1 and ((splits.owners != UNUSED) == (survey.weights > 0)).all()
    if not one_each or (models[0].standardize and l2.any()):
        return None
    widths = np.array([true_width(one, survey) for one in models])
    model = models[int(np.argmax(widths))]
    if not 0 < widths.min() <= widths.max() <= 4 * survey.n_train:
        return None
    reference = Reference(model, survey._replace(x_test=survey.x[:1]))
    centre = np.average(survey.y, weights=survey.weights) * (model.intercept and not model.penalize_intercept)
    rows = np.column_stack([reference.columns, survey.y - centre])
    if not (np.isfinite(rows).all() and np.isfinite(reference.to_user).all()):
        return None
    rows *= np.sqrt(survey.weights)[:, None]
    triangle = triangular_factor(rows)

    spectra, order = [], []
    for width in np.unique(widths):
        waiting = np.flatnonzero(widths == width)
        waiting = waiting[np.argsort(l2[waiting])]
        while len(waiting):
            if (spectrum := _spectrum(triangle, reference.to_user[:, :width], l2[waiting])) is None:
                return None
            served, waiting = np.split(waiting, [len(spectrum.rss)])
            spectra.append(spectrum)
            order.extend(served)
    return RidgeLeverage(
        spectra=spectra,
        place_of_cell=np.argsort(order),
        columns=reference.columns,
        y=survey.y - centre,
        weights=survey.weights,
        row_of_fold=splits.held[:, 0],
        y_centre=float(centre),
        total_weight=float(survey.weights.sum()),
    )


def _spectrum(triangle: np.ndarray, penalty_root: np.ndarray, l2: np.ndarray) -> _Spectrum | None:
    """For as many of the ascending `l2` as one factorisation serves. `triangle` is the R factor of `[design | y]`."""
    width = penalty_root.shape[1]
    design, y = triangle[:, :width], triangle[:, -1]
    factor = np.linalg.qr(np.vstack([design, np.sqrt(l2[0]) * penalty_root]), mode="r")
    if not np.diagonal(factor).all():
        return None
    with np.errstate(all="ignore"):
        mix = np.linalg.solve(factor, np.eye(width))
        condition = np.linalg.norm(np.linalg.norm(factor, axis=0)[:, None] * mix)
    if not condition <= _MAX_CONDITION / 10:
        return None
    _, values, vectors = np.linalg.svd(penalty_root @ mix, full_matrices=False)
    # A small singular value is known only to within the rounding of the largest, which a large l2 would expose.
    l2 = l2[np.sqrt(l2 - l2[0]) * values[0] <= _MAX_CONDITION / 100]
    rotation = mix @ vectors.T
    rotated = design @ rotation
    inverse = 1 / (1 + (values[:, None] * np.sqrt(l2 - l2[0])) ** 2)
    theta = inverse * (rotated.T @ y)[:, None]
    residuals = y[:, None] - rotated @ theta
    return _Spectrum(
        rotation=np.pad(rotation, ((0, triangle.shape[1] - 1 - width), (0, 0))),
        theta=theta,
        inverse=inverse,
        sandwich=inverse**2 * (rotated**2).sum(axis=0)[:, None],
        correlation=inverse * (rotated.T @ residuals),
        rss=(residuals**2).sum(axis=0),
        condition=np.full(len(l2), condition),
    )
