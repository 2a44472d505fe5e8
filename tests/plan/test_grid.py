import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxsl as sl
from tests.regression_oracles import powers, ridge_predictions, training_sets

POLYNOMIAL = sl.LinearRegression(sl.Polynomial(1))
SINE = sl.problems.sine(20, n_test=10)
POINTS = (np.arange(10) + 0.5) / 10


def error(source, degree, l2=0.0):
    xs, ys, _ = training_sets(source, 30)
    fits = [ridge_predictions(powers(x, degree), y, powers(POINTS, degree), l2=l2) for x, y in zip(xs, ys, strict=True)]
    return np.mean((np.array(fits) - np.sin(2 * np.pi * POINTS)) ** 2) + source.noise_sd**2


@pytest.mark.slow
def test_keys_of_the_model_its_basis_and_the_source_each_get_an_axis_in_order():
    grid = {"l2": [1, 0.0], "n_train": np.array([20, 12]), "degree": range(3, 0, -2), "noise_sd": (0.1, 0.5)}
    study = sl.bias_variance(POLYNOMIAL, SINE, grid=grid, replicates=30)
    assert list(study.axes) == list(grid)
    assert study.pointwise.error.shape == (2, 2, 2, 2, 10)
    for index in np.ndindex(2, 2, 2, 2):
        l2, n, degree, noise_sd = (values[i] for values, i in zip(grid.values(), index, strict=True))
        assert_allclose(study.error[index], error(sl.problems.sine(n, noise_sd, 10), degree, l2))
    assert [(best["n_train"], best["noise_sd"]) for best in study.best] == [(20, 0.1), (20, 0.5), (12, 0.1), (12, 0.5)]
    frame = study.to_frame()
    least = frame.loc[frame.groupby(["n_train", "noise_sd"], sort=False)["error"].idxmin(), list(grid)]
    assert study.best == least.to_dict("records")


def test_dicts_of_sources_and_models_add_leading_axes_and_a_model_may_lack_a_key():
    sources = {"quiet": sl.problems.sine(20, 0.1, 10), "loud": sl.problems.sine(20, 1.0, 10)}
    models = {"line": sl.LinearRegression(l2=0.5), "curve": POLYNOMIAL}
    study = sl.bias_variance(models, sources, grid={"degree": [3, 1]}, replicates=30)
    assert study.axes == {"source": ["quiet", "loud"], "model": ["line", "curve"], "degree": [3, 1]}
    expected = [[[error(s, 1, 0.5)] * 2, [error(s, 3), error(s, 1)]] for s in sources.values()]
    assert_allclose(study.error, expected)
    assert study.best[0] == {"source": "quiet", "model": "curve", "degree": 3}


def test_a_grid_over_the_learning_rate_passes_over_the_cell_that_diverges():
    model = sl.LinearRegression(solver=sl.GradientDescent(tol=1e-12, max_steps=2000))
    study = sl.bias_variance(model, SINE, grid={"learning_rate": [50, 0.5, 1e-4]}, replicates=30)
    assert [study.counts[status].tolist() for status in ("diverged", "max_steps")] == [[30, 0, 0], [0, 0, 30]]
    assert_allclose(study.error[1], error(SINE, 1))
    assert study.best == {"learning_rate": 0.5}


def test_a_dotted_path_and_a_tie_that_goes_to_the_first():
    models = {"first": POLYNOMIAL, "second": POLYNOMIAL}
    study = sl.bias_variance(models, SINE, grid={"basis.degree": [3, 1]}, replicates=30)
    assert study.best == {"model": "first", "basis.degree": 3}


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"l2": []}, "at least one value"),
        ({"l2": 0.1}, "list"),
        ({"l2": [0.1, -1]}, "l2"),
        ({"degree": [1.5]}, "degree"),
        ({"n_train": [0]}, "n_train"),
        ({"degree": [1], "basis.degree": [2]}, "same field"),
        ({"l2": range(1000), "noise_sd": range(1000)}, "limit"),
        ([0.1, 1], "dict"),
    ],
)
def test_bad_grids_are_refused_before_compiling(grid, message, compilations):
    with pytest.raises(ValueError, match=message):
        sl.bias_variance(POLYNOMIAL, SINE, grid=grid)
    assert not compilations
