import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxsl as sl

NIST = {
    "norris": (sl.LinearRegression(), 7),
    "pontius": (sl.LinearRegression(sl.Polynomial(2)), 7),
    "noint1": (sl.LinearRegression(intercept=False), 7),
    "noint2": (sl.LinearRegression(intercept=False), 7),
    "filip": (sl.LinearRegression(sl.Polynomial(10)), 11),
    "longley": (sl.LinearRegression(), 11),
    **{f"wampler{i}": (sl.LinearRegression(sl.Polynomial(5)), 7 if i < 5 else 6.5) for i in range(1, 6)},
}


def assert_published(values, entry):
    tolerance = entry.get("usable_abs_tol", entry["printed_abs_tol"])
    np.testing.assert_array_less(np.abs(np.subtract(values, entry["published"])), tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name", NIST)
def test_nist_coefficients_have_the_promised_digits(name, reference, published):
    (model, wanted), certified = NIST[name], published[f"nist_{name}"]
    data = pd.read_csv(reference / f"nist_{name}.csv")
    fit = sl.fit(model, data.drop(columns="y"), data["y"])
    found = np.r_[fit.intercept, fit.coef] if model.intercept else fit.coef
    digits = -np.log10(np.abs(found / certified["coef"]["published"] - 1).max() + 1e-16)
    print(f"{name}: {digits:.1f} digits")
    assert digits >= wanted
    residual_sd = fit.noise_sd * np.sqrt(len(data) / (len(data) - len(found)))
    assert_allclose(residual_sd, certified["residual_sd"]["published"][0], rtol=1e-9, atol=1e-14 * data["y"].max())


@pytest.mark.parametrize(("case", "width", "coef"), [("ols", 8, "coef_t33"), ("best_subset", 2, "coef")])
def test_prostate(case, width, coef, reference, published):
    data, values = pd.read_csv(reference / "esl_prostate.csv"), published[f"esl_prostate_{case}"]
    X, y, train = data.iloc[:, :width], data["lpsa"], data["train"] == 1
    X = (X - X.mean()) / X.std()
    fit = sl.fit(sl.LinearRegression(), X[train], y[train])
    errors = (fit.predict(X[~train]) - y[~train]) ** 2
    assert_published(np.r_[fit.intercept, fit.coef], values[coef])
    assert_published([errors.mean(), errors.sem()], values["test_mse_and_se"])
    if case == "ols":
        assert_published([fit.train_error * train.sum()], values["train_rss"])


@pytest.mark.slow
@pytest.mark.parametrize("degree", [0, 1, 3, 9])
def test_curve_fitting(degree, reference, published):
    t = pd.read_csv(reference / "prml_curvefitting.csv")["t"]
    fit = sl.fit(sl.LinearRegression(sl.Polynomial(degree)), np.arange(10) / 9, t)
    assert_published(np.r_[fit.intercept, fit.coef], published["prml_table1.1"][f"M{degree}"])
