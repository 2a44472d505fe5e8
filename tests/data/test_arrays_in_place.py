"""Changing an array in place does not alter a finished result."""

import pickle
from typing import Any

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxsl as sl
from jaxsl.data import copies
from jaxsl.plan.grid import Grid

RNG = np.random.default_rng(0)
X = RNG.normal(size=(20, 2))
Y = X[:, 0] + RNG.normal(size=20)


class Fixed(sl.Model):
    coef: Any
    unused: float = 0.0

    def train(self, key, x, y, weights):
        return (x, self.coef), None

    def apply(self, params, x):
        return x @ self.coef


@pytest.mark.slow
def test_a_study_replays_the_data_as_they_were():
    x, y, design = X.copy(), Y.copy(), X.copy()
    for source in sl.Resampled(x, y, x, y), sl.Simulated(lambda x: x[:, 0], design, 1.0):
        study = sl.bias_variance(sl.LinearRegression(), source, replicates=2)
        before = study.replay(0)
        for array in x, y, design:
            array *= 3
        after = study.replay(0)
        assert_array_equal(after.x, before.x)
        assert_array_equal(after.fit.coef, before.fit.coef)


def test_a_study_refuses_a_change_in_data_too_large_to_copy(monkeypatch):
    monkeypatch.setattr(copies, "_MOST_COPIED", 10)
    study = sl.bias_variance(sl.LinearRegression(), sl.Resampled(x := X[:, :1].copy(), Y), replicates=2)
    x[3] += 1
    for call in lambda: study.replay(0), study.plot_fits:
        with pytest.raises(ValueError, match="X has been changed in place"):
            call()


def test_a_cross_validation_refits_the_penalties_as_they_were():
    l2, expected = np.ones(2), sl.fit(sl.LinearRegression(l2=1.0), X, Y).coef
    given = sl.cross_validate(sl.LinearRegression(l2=l2), X, Y)
    swept = sl.cross_validate(sl.LinearRegression(), X, Y, grid={"l2": [l2]})
    l2 *= 1e6
    assert_allclose([given.fit.coef, swept.fit.coef], [expected, expected])
    assert_array_equal(swept.best["l2"], 1)


def test_a_fit_keeps_its_models_arrays_and_its_rows():
    buffer = np.empty(X.size + 8)
    x = buffer[-buffer.ctypes.data % 64 // 8 :][: X.size].reshape(X.shape)  # JAX reads an aligned array in place
    x[:] = X
    fit = sl.fit(Fixed(coef := np.ones(2)), x, Y)
    coef *= 5
    x *= 5
    assert fit.predict([[1, 1]]) == pytest.approx(2)
    assert_array_equal(fit.params[0], X)


def test_the_cells_of_a_grid_share_one_copy():
    coef = np.ones(2)
    grid = Grid({"a": Fixed(coef), "b": Fixed(coef)}, None, {"unused": [1, 2, 3]})
    assert len({id(model.coef) for model in grid.models} - {id(coef)}) == 1
    assert len(pickle.loads(pickle.dumps(grid)).models) == 6


def test_a_cell_is_found_by_its_array_where_labels_are_alike():
    coefs = [np.ones(2), np.ones(2) + 1e-12]
    cv = sl.cross_validate(Fixed(coefs[0]), X, Y, grid={"coef": coefs})
    assert_array_equal(cv.refit({"coef": coefs[1]}).model.coef, coefs[1])
