import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxsl as sl
from tests.regression_oracles import decompose, powers, ridge_predictions, training_sets

DESIGN = np.linspace(0, 1, 20)
POINTS = np.linspace(0, 0.6, 20)
FIXED = sl.Simulated(lambda x: jnp.sin(2 * jnp.pi * x[:, 0]), DESIGN, 0.3, x_test=POINTS)
MODEL = sl.LinearRegression(sl.Polynomial(2), l2=0.01)
NO_INTERCEPT = sl.LinearRegression(intercept=False)


@pytest.mark.slow
@pytest.mark.parametrize(("degree", "l2", "x_test"), [(2, 0.01, POINTS), (2, 0.01, DESIGN), (1, 0.0, DESIGN)])
def test_95_percent_intervals_cover_the_exact_values(degree, l2, x_test):
    # On the design's own rows the bias is orthogonal to the fits, so the estimate of bias2 is far from Gaussian.
    model, source = (
        sl.LinearRegression(sl.Polynomial(degree), l2),
        sl.Simulated(FIXED.truth, DESIGN, 0.3, x_test=x_test),
    )
    exact = sl.exact_bias_variance(model, source)
    studies = [sl.bias_variance(model, source, replicates=500, seed=seed) for seed in range(300)]
    for term in "bias2", "variance", "error", "train_error":
        z = np.array([(getattr(s, term) - getattr(exact, term)) / getattr(s.stderr, term) for s in studies])
        print(f"{term}: coverage {np.mean(np.abs(z) < 1.96):.3f}")
        assert 0.91 <= np.mean(np.abs(z) < 1.96) <= 0.99, term
        errors = np.array([getattr(s, term) - getattr(exact, term) for s in studies])
        assert abs(errors.mean()) < 4 * errors.std() / np.sqrt(300), term
    assert not any(study.unreliable for study in studies)


def test_with_one_replicate_per_group_the_standard_errors_are_the_plain_jackknife():
    study = sl.bias_variance(MODEL, FIXED, replicates=40)
    columns, at, truth = powers(DESIGN, 2), powers(POINTS, 2), np.sin(2 * np.pi * POINTS)
    predictions = np.array([ridge_predictions(columns, y, at, l2=0.01) for y in training_sets(FIXED, 40)[1]])
    without = np.array([decompose(np.delete(predictions, i, axis=0), truth) for i in range(40)]).mean(axis=-1)
    assert_allclose([study.stderr.bias2, study.stderr.variance], np.sqrt(39 * without.var(axis=0)))
    assert_allclose(study.stderr.error, ((predictions - truth) ** 2).mean(axis=1).std(ddof=1) / np.sqrt(40))
    assert study.stderr.noise == 0


@pytest.mark.parametrize(("n", "p"), [(30, 8), (10, 25)])
def test_least_squares_on_gaussian_inputs_matches_the_formulas(n, p):
    sigma, signal = 0.7, 2.0
    study = sl.bias_variance(NO_INTERCEPT, sl.problems.linear(n, p, sigma, signal), replicates=2000)
    if p < n:
        expected = {"bias2": 0, "variance": sigma**2 * p / (n - p - 1)}
    else:
        scatter = signal**2 * n / p * (1 - n / p)
        expected = {"bias2": (signal * (1 - n / p)) ** 2, "variance": scatter + sigma**2 * n / (p - n - 1)}
    for term, value in expected.items():
        stderr = np.hypot(getattr(study.stderr, term), getattr(study.test_stderr, term))
        print(f"n={n} p={p} {term}: {getattr(study, term):.5f} +- {stderr:.5f}, formula {value:.5f}")
        assert abs(getattr(study, term) - value) < 3 * stderr
        assert stderr < 0.06 * max(value, 0.01)
    assert study.counts["rank_deficient"] == (2000 if p > n else 0)
    assert not study.unreliable


def test_test_stderr_is_the_error_of_a_mean_over_random_points():
    # At x the variance is |x|^2 / (n - p - 1), a scaled chi-square whose kurtosis is 3 + 12 / p.
    study = sl.bias_variance(NO_INTERCEPT, sl.problems.linear(30, 8), replicates=2000)
    assert_allclose(study.test_stderr.error, study.pointwise.error.std(ddof=1) / np.sqrt(1000))
    expected = np.sqrt(2 * 8) / 21 / np.sqrt(1000)
    assert abs(study.test_stderr.variance / expected - 1) < 3 * np.sqrt((2 + 12 / 8) / (4 * 1000))


def test_groups_of_unequal_size_get_the_delete_m_jackknife():
    # Busing, Meijer and van der Leeden (1999). The pseudo-values of a mean are the groups' own means.
    predictions = np.random.default_rng(0).normal(size=(100, 1))
    errors = predictions[:, 0] ** 2
    groups = [errors[first::64] for first in range(64)]
    variance = np.mean([len(group) / (100 - len(group)) * (group.mean() - errors.mean()) ** 2 for group in groups])
    assert_allclose(sl.decompose(predictions, truth=[0.0]).stderr.error, np.sqrt(variance), rtol=1e-10)


def test_weighted_test_points_get_the_sandwich_standard_error():
    rng = np.random.default_rng(0)
    predictions, y, weights = rng.normal(size=(10, 30)), rng.normal(size=30), rng.uniform(0.1, 3, 30)
    mean = sm.WLS(((predictions - y) ** 2).mean(axis=0), np.ones(30), weights).fit(cov_type="HC1")
    assert_allclose(sl.decompose(predictions, y, weights=weights).test_stderr.error, mean.bse[0], rtol=1e-10)
