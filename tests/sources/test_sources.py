import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import make_friedman1

import jaxsl as sl

KEY, OTHER = jax.random.key(0), jax.random.key(1)
ROWS = np.arange(10.0)
FOUR_SIGMA = 6e-5


def sample(source, input_key=KEY, label_key=OTHER):
    return jax.device_get(jax.jit(lambda *keys: source.sample(*keys))(input_key, label_key))


def drawn_rows(source, count=4000):
    x, y, weights = jax.jit(jax.vmap(lambda key: source.sample(key, key)))(jax.random.split(KEY, count))
    return np.asarray(x[:, :, 0]).astype(int), np.asarray(y), np.asarray(weights)


def test_sine(x64):
    source = sl.problems.sine(5000, 0.4, n_test=4)
    (x, y, weights), test = sample(source), source.test_set(KEY)
    assert scipy.stats.kstest(x[:, 0], "uniform").pvalue > FOUR_SIGMA
    assert scipy.stats.kstest((y - np.sin(2 * np.pi * x[:, 0])) / 0.4, "norm").pvalue > FOUR_SIGMA
    assert (weights == 1).all()
    assert_allclose(test.x[:, 0], [0.125, 0.375, 0.625, 0.875])
    assert_allclose(test.noise, 0.16)
    assert not test.random


def test_linear_has_the_given_signal_and_covariance(x64):
    covariance = np.array([[1.0, 0.6], [0.6, 2.0]])
    x, y, _ = sample(sl.problems.linear(5000, 2, noise_sd=0, signal=3, covariance=covariance))
    beta, residual = np.linalg.lstsq(x, y)[:2]
    assert_allclose([np.linalg.norm(beta), *residual], [3, 0], atol=1e-12)
    stderr = np.sqrt((covariance**2 + np.outer(np.diag(covariance), np.diag(covariance))) / 5000)
    assert (np.abs(x.T @ x / 5000 - covariance) < 4 * stderr).all()


def test_friedman1_has_the_truth_of_scikit_learn(x64):
    x, y = make_friedman1(20, 7, random_state=0)
    assert_allclose(sl.problems.friedman1(n_features=7).truth(x), y)


def test_noise_may_vary_with_x_and_need_not_be_gaussian(x64):
    design = np.linspace(1, 2, 50)
    source = sl.Simulated(jnp.log, design, lambda x: x**2, errors=lambda key, n: jax.random.rademacher(key, (n,)))
    (x, y, _), test = sample(source), source.test_set(KEY)
    assert_array_equal(x[:, 0], design)
    assert_allclose(np.abs(y - np.log(design)), design**2)
    assert_allclose([test.target, test.noise], [np.log(design), design**4], atol=1e-15)
    assert not test.random


def test_inputs_and_labels_have_separate_keys_and_follow_the_callers_precision():
    first, second = (sample(sl.problems.sine(), KEY, key) for key in (KEY, OTHER))
    assert_array_equal(first.x, second.x)
    assert (first.y != second.y).all()
    assert first.x.dtype == first.y.dtype == np.float32


def test_the_bootstrap_draws_rows_uniformly_and_independently_with_their_labels_and_weights():
    rows, y, weights = drawn_rows(sl.Resampled(ROWS, 2 * ROWS, weights=ROWS + 1, n_train=7))
    assert_array_equal([y, weights], [2 * rows, rows + 1])
    for other in range(1, 7):
        assert scipy.stats.chisquare(np.bincount(10 * rows[:, 0] + rows[:, other], minlength=100)).pvalue > FOUR_SIGMA


@pytest.mark.parametrize("n", [2**16, 2**16 + 1])
def test_the_bootstrap_of_many_rows_is_uniform(n):
    rows = drawn_rows(sl.Resampled(np.arange(n), np.zeros(n), n_train=100), 200)[0]
    assert scipy.stats.kstest((rows.ravel() + 0.5) / n, "uniform").pvalue > FOUR_SIGMA


def test_a_subsample_is_half_the_rows_without_repeats():
    rows = drawn_rows(sl.Resampled(ROWS, ROWS, scheme="subsample"))[0]
    assert rows.shape == (4000, 5)
    assert (np.diff(np.sort(rows)) > 0).all()
    assert np.abs(np.bincount(rows.ravel()) - 2000).max() < 4 * np.sqrt(4000 / 4)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sl.Resampled(ROWS, ROWS, scheme="jackknife"), "scheme"),
        (lambda: sl.Resampled(ROWS, ROWS, scheme="subsample", n_train=10), "n_train"),
        (lambda: sl.Resampled(ROWS, ROWS, X_test=ROWS), "y_test"),
        (lambda: sl.Resampled(ROWS, ROWS, np.ones((3, 2)), np.ones(3)), "X_test has 2 column"),
        (lambda: sl.Simulated(jnp.sin, ROWS, -1), "noise_sd"),
        (lambda: sl.Simulated(jnp.sin, ROWS, 1, n_train=5), "fixed design has 10 rows"),
        (lambda: sample(sl.Simulated(jnp.sin, lambda key, n: ROWS, 1)), "n_train"),
        (lambda: sample(sl.Simulated(jnp.sum, ROWS, 1)), "truth must return one value per row"),
        (lambda: sl.problems.linear(n_features=2, covariance=[[1, 2], [2, 1]]), "positive definite"),
        (lambda: sl.problems.friedman1(n_features=4), "n_features"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_numpys_random_numbers_are_refused():
    rng = np.random.default_rng(0)
    source = sl.Simulated(lambda x: x[:, 0], [0.0, 1.0, 2.0], 1.0, errors=lambda key, n: rng.normal(size=n))
    with pytest.raises(ValueError, match=r"errors.*jax\.random"):
        sl.bias_variance(sl.LinearRegression(), source)


def test_the_sine_is_right_to_the_rounding_of_its_argument(x64):
    x = np.concatenate([np.linspace(0, 1, 101), np.random.default_rng(0).random(200)])
    with mpmath.workdps(40):
        expected = [float(mpmath.sinpi(2 * mpmath.mpf(value))) for value in x]
    rounding_of_two_pi_x = 2 * np.pi * np.finfo(float).eps
    np.testing.assert_allclose(sl.problems.sine().truth(x[:, None]), expected, rtol=0, atol=rounding_of_two_pi_x)
