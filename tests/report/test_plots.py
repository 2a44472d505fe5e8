import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import jaxsl as sl
from jaxsl.report import canvas
from tests.regression_oracles import training_sets

MODEL = sl.LinearRegression(sl.Polynomial(1))
SINE = sl.problems.sine(25, n_test=40)


@pytest.fixture(scope="module")
def curve():
    return sl.bias_variance(MODEL, SINE, grid={"degree": [3, 0, 1, 9]})


@pytest.fixture(scope="module")
def surface():
    return sl.bias_variance(MODEL, SINE, grid={"degree": [1, 3, 5], "l2": [1e-4, 1e-3, 0.01, 1.0]})


def lines(ax):
    return {line.get_label(): line.get_xydata() for line in ax.lines}


@pytest.mark.slow
def test_the_curve_shows_each_term_its_band_the_best_cell_and_the_unreliable_ones(curve, tmp_path):
    (ax,) = curve.plot(tmp_path / "curve.png").axes
    drawn, order = lines(ax), [1, 2, 0, 3]
    for label, values in {"error": curve.error, "bias²": curve.bias2, "variance": curve.variance}.items():
        assert_allclose(drawn[label], np.column_stack([[0, 1, 3, 9], values[order]]))
    assert_allclose(drawn["best"], [[3, curve.error[0]]])
    assert drawn["unreliable"][:, 0].tolist() == [9]
    x, y = ax.collections[0].get_paths()[0].vertices.T
    assert_allclose(np.ptp(y[x == 1]), 4 * curve.stderr.error[2])
    assert x.max() == 3
    assert ax.get_ylim()[0] < curve.noise[0] < curve.error[:3].max() < ax.get_ylim()[1]
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_two_numeric_keys_make_heat_maps(surface, tmp_path):
    maps = {ax.get_title(): ax for ax in surface.plot(tmp_path / "heat.png").axes if ax.images}
    assert list(maps) == ["error", "bias²", "variance"]
    assert_allclose(maps["error"].images[0].get_array(), surface.error)
    assert (maps["error"].get_ylabel(), maps["error"].get_xlabel()) == ("degree", "l2")
    assert lines(maps["error"])["best"].tolist() == [list(np.unravel_index(surface.error.argmin(), (3, 4)))[::-1]]


def test_curves_along_one_key_get_a_panel_for_each_value_of_the_other(surface, tmp_path):
    axes = surface.plot(tmp_path / "panels.png", x="l2").axes
    assert [(ax.get_title(), ax.get_xscale()) for ax in axes] == [(f"degree = {d}", "log") for d in (1, 3, 5)]
    assert_allclose([lines(ax)["error"][:, 1] for ax in axes], surface.error)
    with pytest.raises(ValueError, match="grid's keys"):
        surface.plot(x="n_train")


def test_a_dict_of_models_makes_bars_and_its_names_stay_text(tmp_path):
    study = sl.bias_variance({r"$\oops$": MODEL, "cubic": sl.LinearRegression(sl.Polynomial(3))}, SINE)
    (ax,) = study.plot(tmp_path / "models.png").axes
    assert_allclose([bar.get_height() for bar in ax.patches[:4]], np.r_[study.error, study.bias2])
    assert [label.get_text() for label in ax.get_xticklabels()] == [r"\$\oops\$", "cubic"]


def test_a_study_with_no_grid_draws_on_the_callers_axes(tmp_path):
    study, ax = sl.bias_variance(MODEL, SINE), Figure(layout="constrained").subplots()
    assert study.plot(tmp_path / "single.png", ax=ax) is ax.figure
    expected = [study.error, study.bias2, study.variance, study.noise, study.train_error]
    assert_allclose([bar.get_height() for bar in ax.patches], expected)


@pytest.mark.slow
def test_the_fits_are_the_first_replicates_of_the_best_cell(curve, tmp_path):
    (ax,) = curve.plot_fits(tmp_path / "fits.png", count=5).axes
    points, (xs, ys, _) = curve.x_test[:, 0], training_sets(SINE, 5)
    expected = [np.polynomial.Polynomial.fit(x[:, 0], y, 3)(points) for x, y in zip(xs, ys, strict=True)]
    assert_allclose([line.get_ydata() for line in ax.lines[:5]], expected)
    assert_allclose(lines(ax)["truth"][:, 1], np.sin(2 * np.pi * points))
    assert_allclose(lines(ax)["mean fit"][:, 1], curve.central[0])


@pytest.mark.slow
def test_out_of_bag_fits_are_drawn_over_the_data(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 25, 60).astype(float)
    y = np.sqrt(x) + 0.5 * rng.normal(size=60)
    study = sl.bias_variance(sl.LinearRegression(sl.Polynomial(2)), sl.Resampled(x, y))
    (ax,) = study.plot_fits(tmp_path / "out_of_bag.png").axes
    assert sorted(lines(ax)["data"].tolist()) == sorted(np.column_stack([x, y]).tolist())
    assert ax.get_ylim()[0] < y.min() < y.max() < ax.get_ylim()[1]
    # Tied rows are left out by different fits, so their means differ; the curve has one value for each x.
    expected = [[value, study.central[x == value].mean()] for value in np.unique(x)]
    assert_allclose(lines(ax)["mean fit"], expected)


def test_an_infinite_grid_value_gets_a_place_of_its_own():
    _, (ax,) = canvas.panels()
    assert canvas.x_positions(ax, "limit", [1.0, 2.0, np.inf]).tolist() == [0, 1, 2]
    assert [label.get_text() for label in ax.get_xticklabels()] == ["1", "2", "inf"]


def test_a_negative_variance_stays_in_view():
    # In `worse`, a tenth of the fits escape the others' mistake, so scatter lowers the error.
    worse, better = np.ones((1000, 20), int), np.zeros((1000, 20), int)
    worse[::10], better[::100] = 0, 1
    study = sl.decompose({"worse": worse, "better": better}, np.zeros(20, int), loss="zero_one")
    assert_allclose(study.variance, [-0.1, 0.01])
    assert study.plot().axes[0].get_ylim()[0] < -0.1
