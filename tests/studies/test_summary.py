import numpy as np
import pytest
import statsmodels.api as sm

import jaxsl as sl
from tests.mixed_tables import mixed_table, prepared

X, Y = mixed_table(missing=False)
CODED = sm.add_constant(prepared(scale=False).fit_transform(X).astype(float))
WEIGHTS = np.arange(len(Y)) % 3
ROWS = np.repeat(np.arange(len(Y)), WEIGHTS)


def assert_equal(summary, theirs, level=0.95):
    expected = [theirs.params, theirs.bse, theirs.tvalues, theirs.pvalues, *theirs.conf_int(1 - level).T]
    np.testing.assert_allclose(summary.to_frame().iloc[:, 1:].T, expected, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "theirs", "y"),
    [
        (sl.LinearRegression(), sm.OLS, Y),
        (sl.LogisticRegression(), sm.Logit, (Y + 3 * np.cos(np.arange(90)) > 12).astype(int)),
        (sl.PoissonRegression(), sm.Poisson, Y.round()),
    ],
)
def test_a_summary_is_statsmodels(model, theirs, y):
    model = sl.Pipeline(sl.OneHot(), model)
    summary = sl.fit(model, X, y).summary()
    assert summary.names[:3] == ("intercept", "load", "region=north")
    assert_equal(summary, theirs(y, CODED).fit(disp=0))
    assert_equal(sl.fit(model, X, y, WEIGHTS).summary(0.8), theirs(y[ROWS], CODED[ROWS]).fit(disp=0), 0.8)


def test_without_an_intercept_and_with_a_basis():
    summary = sl.fit(sl.LinearRegression(sl.Polynomial(2), intercept=False), X[["age"]], Y).summary()
    assert summary.names == ("age", "age^2")
    assert_equal(summary, sm.OLS(Y, np.column_stack([X.age, X.age**2])).fit())


def test_a_subsets_intervals_are_those_of_its_columns_and_called_naive():
    fit = sl.fit(sl.BestSubset(2), CODED[:, 1:], Y)
    summary, kept = fit.summary(), np.append(True, fit.chosen)
    np.testing.assert_allclose(summary.lower[kept], sm.OLS(Y, CODED[:, kept]).fit().conf_int()[:, 0], rtol=1e-8)
    assert np.isnan(summary.lower[~kept]).all()
    assert "naive" in str(summary)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxsl.FitWarning")
@pytest.mark.parametrize(
    ("model", "x", "y", "reason"),
    [
        (sl.LinearRegression(l2=1.0), CODED[:, 1:], Y, "a penalty biases"),
        (sl.LinearRegression(l1=1.0), CODED[:, 1:], Y, "a penalty biases"),
        (sl.LinearRegression(), CODED[:, [1, 1]], Y, "do not determine"),
        (sl.LogisticRegression(), Y, Y > 12, "no maximum"),
        (sl.LogisticRegression(), CODED[:, 1:3], np.arange(90) % 3, "two classes only"),
        (sl.LDA(), CODED[:, 1:], Y > 12, "LDA does not give any"),
        (sl.Tree(2), CODED[:, 1:], Y, "Tree has no coefficients"),
    ],
)
def test_a_summary_says_why_it_has_no_standard_errors(model, x, y, reason):
    summary = sl.fit(model, x, y).summary()
    assert np.isnan(summary.p_value).all()
    assert reason in " ".join(str(summary).split())
    assert "tabular" in summary.to_latex()
