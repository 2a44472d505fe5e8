import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge

import jaxsl as sl
from tests.fast_and_plain import assert_folds_agree, assert_studies_agree

RNG = np.random.default_rng(0)
X, AT, WEIGHTS = RNG.normal(size=(40, 3)), RNG.normal(size=(20, 3)), RNG.integers(3, size=40)
Y = 5 + np.sin(X[:, 0]) + RNG.normal(size=40) / 5


def test_without_an_intercept_it_is_scikit_learns_also_far_from_0():
    expected = KernelRidge(alpha=0.3, kernel="rbf", gamma=1 / 8).fit(X, Y, WEIGHTS).predict(AT)
    for offset in 0, 1e8:
        fit = sl.fit(sl.KernelRidge(2, 0.3, intercept=False), X + offset, Y, WEIGHTS)
        assert_allclose(fit.predict(AT + offset), expected, rtol=1e-7 if offset else 1e-12)


def test_the_intercept_solves_the_bordered_system():
    system = np.pad(np.exp(-cdist(X, X) / 2) + 0.3 * np.eye(40), (0, 1), constant_values=1)
    system[-1, -1] = 0
    *dual, intercept = np.linalg.solve(system, np.append(Y, 0))
    fit = sl.fit(sl.KernelRidge(2, 0.3, "laplace"), X, Y)
    assert_allclose(fit.predict(AT), np.exp(-cdist(AT, X) / 2) @ dual + intercept, rtol=1e-12)


def test_a_linear_kernel_gives_ridge_regression():
    fit = sl.fit(sl.KernelRidge(l2=2, kernel=lambda a, b: a @ b.T), X, Y, WEIGHTS)
    assert_allclose(fit.predict(AT), Ridge(2).fit(X, Y, WEIGHTS).predict(AT), rtol=1e-11)


def test_without_a_penalty_it_interpolates_and_says_if_rows_repeat():
    assert_allclose(sl.fit(sl.KernelRidge(l2=0), X, Y).predict(X), Y, rtol=1e-9)
    with pytest.warns(sl.FitWarning, match="rank_deficient"):
        fit = sl.fit(sl.KernelRidge(l2=0), [0, 0, 1], [1, 3, 7])
    assert_allclose(fit.predict([0, 1]), [2, 7], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("source", [sl.problems.sine(20, n_test=9), sl.Resampled(X, Y, weights=WEIGHTS)])
def test_one_reduction_gives_every_penalty(source, intercept):
    model = sl.KernelRidge(0.5, intercept=intercept)
    assert_studies_agree("kernel_path", model, source, {"l2": [1e-4, 0.1, 10]})


@pytest.mark.slow
def test_one_reduction_serves_every_penalty_of_a_fold():
    assert_folds_agree("kernel_path", sl.KernelRidge(), X, Y, {"l2": [0.01, 0.1, 1], "width": [1, 2]}, folds=3)


def test_the_exact_terms_are_those_that_a_study_converges_to():
    source = sl.Simulated(lambda x: x[:, 0] ** 2, X, 0.5, x_test=AT)
    exact, study = sl.exact_bias_variance(sl.KernelRidge(), source), sl.bias_variance(sl.KernelRidge(), source)
    for term in "bias2", "variance", "train_error":
        assert abs(getattr(study, term) - getattr(exact, term)) < 4 * getattr(study.stderr, term)


@pytest.mark.slow
def test_the_gradient_in_the_width_is_the_finite_difference(x64):
    def loss(width):
        return sl.tuning.cv_loss(sl.KernelRidge(width, kernel="laplace"), jax.random.key(0), X, Y, folds=2)

    assert jax.grad(loss)(1.0) == pytest.approx(float(loss(1 + 1e-6) - loss(1 - 1e-6)) / 2e-6, rel=1e-6)


def test_too_many_rows_are_refused_with_the_alternative():
    with pytest.raises(ValueError, match=r"30,000 rows, and the limit is.*RandomFeatures"):
        sl.fit(sl.KernelRidge(), np.arange(30_000), np.arange(30_000))
