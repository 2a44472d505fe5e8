"""One set of coordinates for a linear model's columns, shared by all the training sets of a study.

`train` centres and whitens each training set by itself, which is safe but slow. Here that is done once, on the rows of
the survey: the reference sample. A typical training set then has a Gram matrix near a multiple of the identity, so
the normal equations lose few digits.
"""

from contextlib import suppress
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsl.base.basis import as_basis
from jaxsl.base.fitter import Survey
from jaxsl.data.arrays import ROUNDING
from jaxsl.learners.linear.model import Frame, LinearModel
from jaxsl.runtime import devices
from jaxsl.runtime.compiled import call_compiled
from jaxsl.runtime.pytrees import replace
from jaxsl.solvers.whitening import UNROLLED

_MOST_INFLATION = 4  # of a column's variance by the others, where scaling is enough


def shares_a_frame(model: LinearModel) -> bool:
    """Whether fixed coordinates can serve every training set."""
    is_fixed = np.ndim(model.l2) == 0 and not model.is_lasso and not as_basis(model.basis).varies_by_fit
    return is_fixed and (model.has_free_intercept or not model.standardize)


class SharedColumns(eqx.Module):
    """A linear model's columns, the constant first if it has one, in coordinates shared by all training sets."""

    model: LinearModel
    frame: Frame
    mix: Any
    """The matrix that the columns are multiplied by. It is upper triangular, so a lower degree keeps the first ones."""
    only_scales: bool = False
    """Whether `mix` is diagonal, which saves a product as costly as the Gram matrix's."""

    def __call__(self, x: Float[Array, "n d"]) -> Float[Array, "n q"]:
        columns = self.model.columns(self.frame, x)
        if self.mix is None or self.only_scales:
            columns = jnp.pad(columns, ((0, 0), (int(self.model.intercept), 0)), constant_values=1)
            return columns if self.mix is None else columns * jnp.diagonal(self.mix)[None]
        return columns @ self.mix[1:] + self.mix[:1] if self.model.intercept else columns @ self.mix


class Reference(eqx.Module):
    """A linear model's design on the rows of a survey, and its penalty in the same coordinates. All NumPy."""

    design: SharedColumns
    columns: np.ndarray
    test_columns: np.ndarray
    to_user: np.ndarray
    """From coefficients on `columns` to those that are penalised. A free intercept has a row of zeros."""
    from_user: np.ndarray
    """`columns @ from_user` are the user's columns, centred unless the intercept is penalised."""
    expected_weights: np.ndarray
    """The weight that each row is expected to have in a training set."""
    padding: np.ndarray | None
    """For a padded basis, 1 for each column of zeros. They come last. A fitter must hold their coefficients at 0."""
    selection: np.ndarray | None
    """From the design's columns to these."""

    def __init__(self, model: LinearModel, survey: Survey, most_columns: int | None = None) -> None:
        """Of a padded basis, only `most_columns` are kept, which must include all that are not padding."""
        model = replace(model, standardize=False, l2=0.0)
        frame, *arrays = jax.device_get(call_compiled(_measure, model, survey.x, survey.weights, survey.x_test))
        self.design = SharedColumns(model, frame, None)
        columns, test_columns, to_user, from_user = arrays
        self.padding = self.selection = None
        if (absent := as_basis(model.basis).padding_columns) is not None:
            absent = np.pad(absent, (int(model.intercept), 0))
            kept = np.argsort(absent, kind="stable")[:most_columns]
            self.padding, self.selection = 1.0 * absent[kept], np.eye(len(absent))[:, kept]
            columns, test_columns = columns[:, kept], test_columns[:, kept]
            to_user, from_user = to_user[np.ix_(kept, kept)], from_user[np.ix_(kept, kept)]
        self.columns, self.test_columns = columns, test_columns
        self.to_user, self.from_user = np.array(to_user), np.array(from_user)
        if model.has_free_intercept:
            self.to_user[0] = self.from_user[0, 1:] = 0
        self.expected_weights = survey.weights * survey.n_train / len(survey.weights)

    def mixed(self, mix: np.ndarray) -> SharedColumns:
        """What gives `columns @ mix` for any inputs."""
        if self.selection is not None:
            return replace(self.design, mix=self.selection @ mix)
        return replace(self.design, mix=mix, only_scales=len(mix) > UNROLLED and not np.triu(mix, 1).any())

    def whitening(self, l2: float, standardize: bool, may_only_scale: bool = False) -> tuple[np.ndarray, float]:
        """The `mix` that makes the expected penalised Gram matrix a multiple of I, and the condition number before.

        With `may_only_scale`, many columns that are nearly uncorrelated already are only scaled.
        """
        rows = np.sqrt(self.expected_weights)[:, None] * self.columns
        spread = (
            np.linalg.norm(rows @ self.from_user, axis=0) / np.sqrt(self.expected_weights.sum()) if standardize else 1.0
        )
        rows = np.vstack([rows, np.sqrt(l2) * (spread * self.to_user.T).T])
        if self.padding is not None:
            rows = np.vstack([rows, np.diag(self.padding) * np.sqrt(self.expected_weights.sum())])
        if not np.isfinite(rows).all() or not rows.any(axis=0).all():
            return self.from_user, np.inf
        if may_only_scale and rows.shape[1] > UNROLLED and (scaled := self._scaling(rows)):
            return scaled
        triangle = triangular_factor(rows)
        if not np.diagonal(triangle).all():
            return self.from_user, np.inf
        inverse = np.linalg.solve(triangle, np.eye(len(triangle)))
        with np.errstate(over="ignore"):
            condition = np.linalg.norm(np.linalg.norm(rows, axis=0)[:, None] * inverse)
        return inverse * np.sqrt(self.expected_weights.sum()), float(condition)

    def _scaling(self, rows: np.ndarray) -> tuple[np.ndarray, float] | None:
        with np.errstate(all="ignore"), suppress(np.linalg.LinAlgError):
            scale = np.diagonal(gram := rows.T @ rows) ** -0.5
            inflation = np.abs(np.diagonal(np.linalg.inv(gram * np.outer(scale, scale))))
            if inflation.max() < _MOST_INFLATION:
                return np.diag(scale * np.sqrt(self.expected_weights.sum())), float(np.sqrt(inflation.sum()))
        return None


def triangular_factor(rows: np.ndarray) -> np.ndarray:
    """The R of their QR factorisation."""
    if devices.repays_copying(len(rows) * rows.shape[1] ** 2):
        return np.asarray(call_compiled(_triangular_factor, rows))
    return np.asarray(np.linalg.qr(rows, mode="r"))


def _triangular_factor(rows: Array) -> Array:
    return jnp.linalg.qr(rows, mode="r")


def true_width(model: LinearModel, survey: Survey) -> int:
    """The model's number of coefficients, without those of padding."""
    return model.n_coefficients(survey.x.shape[1]) - int(model.n_padding_columns or 0)


def _measure(model: LinearModel, x: Array, weights: Array, x_test: Array) -> tuple[Any, ...]:
    frame = model.frame(jax.random.key(0), x, weights)
    design = SharedColumns(model, frame, None)
    first = 0 if model.intercept else 1
    coordinates = model.coordinates_with_level(frame, model.n_coefficients(x.shape[1]) - model.intercept, x.dtype)
    columns = design(x)
    if frame.centre is not None:  # whitening would scale up a column that varies only by rounding
        rounding = ROUNDING * jnp.finfo(x.dtype).eps * jnp.abs(jnp.pad(frame.centre, (1, 0)))
        spread = jnp.sqrt(weights @ columns**2 / weights.sum())
        columns = jnp.where((spread <= rounding)[None], 0, columns)
    return frame, columns, design(x_test), *(matrix[first:, first:] for matrix in coordinates)
