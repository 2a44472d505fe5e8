import jax
import numpy as np
import pytest
import scipy.stats
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn.linear_model import PoissonRegressor
from sklearn.metrics import mean_poisson_deviance

import jaxsl as sl

RNG = np.random.default_rng(0)
X, WEIGHTS = RNG.normal(size=(50, 3)), RNG.integers(3, size=50)
Y = RNG.poisson(np.exp(1 + X[:, 0] - X[:, 1] / 2))


@pytest.mark.parametrize("scale", [1, 10**6])
def test_the_fit_is_statsmodels_also_far_from_0(scale):
    expected = sm.GLM(scale * Y, sm.add_constant(X), sm.families.Poisson(), freq_weights=WEIGHTS).fit(tol=1e-13)
    fit = sl.fit(sl.PoissonRegression(), X, scale * Y, WEIGHTS)
    assert_allclose([fit.intercept, *fit.coef], expected.params, rtol=1e-10)
    assert_allclose([fit.intercept_stderr, *fit.coef_stderr], expected.bse, rtol=1e-7)
    assert_allclose([fit.log_likelihood, fit.train_error], [expected.llf, expected.deviance / WEIGHTS.sum()])
    assert not hasattr(fit, "noise_sd")
    assert_allclose(sl.fit(sl.PoissonRegression(), X + 1e8, scale * Y, WEIGHTS).coef, fit.coef, atol=1e-7)


def test_the_penalties_and_the_solvers_minimise_the_stated_objective():
    expected = PoissonRegressor(alpha=2 * 3 / 50, solver="newton-cholesky", tol=1e-14).fit(X, Y).coef_
    assert_allclose(sl.fit(sl.PoissonRegression(l2=3), X, Y).coef, expected, rtol=1e-9)
    assert_allclose(sl.fit(sl.PoissonRegression(l2=3, solver=sl.GradientDescent()), X, Y).coef, expected, atol=1e-5)
    fit = sl.fit(sl.PoissonRegression(l1=45), X, Y)
    pull = X.T @ (Y - fit.predict(X))
    assert_allclose(pull[:2], [45, -45])
    assert fit.coef[2] == 0 and abs(pull[2]) < 45


@pytest.mark.slow
def test_a_fit_with_no_maximum_or_no_unique_one_says_so():
    for x, y, status in ([0, 0, 1, 1], [0, 0, 2, 4], "separated"), ([0, 0, 1, 1], [0] * 4, "separated"):
        with pytest.warns(sl.FitWarning, match=status):
            fit = sl.fit(sl.PoissonRegression(), x, y)
        assert_allclose(fit.predict([0, 1]), [0, np.mean(y[2:])], atol=1e-9)
    with pytest.warns(sl.FitWarning, match="rank_deficient"):
        twice = sl.fit(sl.PoissonRegression(), X[:, [0, 0]], Y)
    assert_allclose(twice.coef, sl.fit(sl.PoissonRegression(), X[:, 0], Y).coef[0] / 2)


@pytest.mark.slow
@pytest.mark.parametrize("mean", [0.05, 3, 900, 5000])
def test_the_problem_draws_poisson_counts_and_knows_their_deviance(mean, x64):
    problem = sl.problems.poisson(20_000, [0.0], np.log(mean), n_test=2)
    y, counts = np.asarray(problem.sample(*jax.random.split(jax.random.key(0))).y), np.arange(10_000)
    shares = np.searchsorted(np.sort(y), counts, side="right") / len(y)
    assert np.abs(shares - scipy.stats.poisson.cdf(counts, mean)).max() < 1.95 / len(y) ** 0.5  # Kolmogorov's 0.1%
    study = sl.bias_variance(sl.PoissonRegression(), sl.problems.poisson(400, [0.0], np.log(mean), 2), replicates=2)
    chances = scipy.stats.poisson.pmf(counts, mean)
    assert_allclose(study.noise, mean_poisson_deviance(counts, np.full(10_000, mean), sample_weight=chances), rtol=1e-9)


def test_the_terms_are_deviances_from_the_geometric_mean():
    predictions, y = RNG.uniform(1, 5, size=(20, 50)), Y
    study, centre = sl.decompose(predictions, y, loss="poisson"), scipy.stats.gmean(predictions)
    assert_allclose(study.bias2_plus_noise, mean_poisson_deviance(y, centre))
    assert_allclose(study.variance, np.mean([mean_poisson_deviance(centre, row) for row in predictions]))
    assert_allclose(study.error, np.mean([mean_poisson_deviance(y, row) for row in predictions]))


@pytest.mark.slow
def test_a_right_model_has_a_variance_of_its_coefficients_over_its_rows():
    study = sl.bias_variance(
        sl.PoissonRegression(), sl.problems.poisson(n_test=20_000), grid={"n_train": [500, 1000]}, replicates=400
    )
    assert study.loss == "poisson"
    assert np.all(np.abs(study.variance - [3 / 500, 3 / 1000]) < 4 * study.stderr.variance)


@pytest.mark.slow
def test_any_regressor_can_be_scored_by_the_deviance():
    folds = np.arange(50) % 2
    cv = sl.cross_validate(sl.LinearRegression(l2=1e4), X, Y, folds=folds, loss="poisson")
    fit = sl.fit(sl.LinearRegression(l2=1e4), X[folds == 1], Y[folds == 1])
    assert_allclose(cv.fold_errors[0], mean_poisson_deviance(Y[folds == 0], fit.predict(X[folds == 0])))
    study = sl.bias_variance(sl.LinearRegression(), sl.Resampled(X, Y), loss="poisson", replicates=64)
    assert study.error == np.inf and np.isnan(study.variance) and "predicted 0 or less" in str(study)
    assert sl.cross_validate(sl.Tuned(sl.PoissonRegression(), {"l2": [1, 9]}, folds=2), X, Y, folds=2).loss == "poisson"


def test_negative_counts_and_unknown_noise_are_refused():
    for call in (
        lambda: sl.fit(sl.PoissonRegression(), X, Y - 1),
        lambda: sl.cross_validate(sl.Tree(), X, Y - 1, loss="poisson"),
        lambda: sl.bias_variance(sl.PoissonRegression(), sl.Resampled(X, Y, X, Y - 1)),
    ):
        with pytest.raises(ValueError, match="needs y >= 0, but y holds -1"):
            call()
    with pytest.raises(ValueError, match=r"real data, or problems.poisson"):
        sl.bias_variance(sl.PoissonRegression(), sl.problems.friedman1())
