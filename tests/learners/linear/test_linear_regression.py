import itertools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge
from sklearn.preprocessing import PolynomialFeatures

import jaxsl as sl
from tests.regression_oracles import DISTINCT, OPTIONS, name_of, powers, ridge, ridge_predictions

RNG = np.random.default_rng(0)
X = RNG.normal(size=(20, 4)) * [1, 10, 0.1, 3] + [0, 5, -1, 2]
Y = X @ [1.0, 0.2, -4, 0.5] + 3 + RNG.normal(size=20)
WEIGHTS = RNG.integers(0, 4, 20).astype(float)
DEPENDENT = np.column_stack([X[:, :3], 2 * X[:, 0] - X[:, 1]])
WIDE = RNG.normal(size=(6, 9)) * np.arange(1, 10) + 1
KEY = jax.random.key(0)


def derivative(function, at, step):
    """A second-order difference from the right, as a penalty cannot be negative."""
    return (4 * function(at + step) - 3 * function(at) - function(at + 2 * step)) / (2 * step)


def assert_fit(fit, expected, rtol=1e-9):
    assert_allclose(np.r_[fit.coef, fit.intercept], np.r_[expected], rtol=rtol, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("design", "options"),
    [*itertools.product(["full", "dependent"], OPTIONS), *itertools.product(["wide"], DISTINCT)],
    ids=lambda value: value if isinstance(value, str) else name_of(value),
)
def test_every_option_matches_the_formula(design, options):
    x = {"full": X, "dependent": DEPENDENT, "wide": WIDE}[design]
    y, weights = (Y[:6], 1 + WEIGHTS[:6]) if design == "wide" else (Y, WEIGHTS)
    for l2 in 1e-9, 0.7, 1e4:
        fit = sl.fit(sl.LinearRegression(l2=l2, **options), x, y, weights)
        assert_fit(fit, ridge(x, y, weights, l2, **options))
    if design != "full":
        with pytest.warns(sl.FitWarning, match="rank_deficient"):
            fit = sl.fit(sl.LinearRegression(**options), x, y, weights)
    else:
        fit = sl.fit(sl.LinearRegression(**options), x, y, weights)
    assert_fit(fit, ridge(x, y, weights, **options))


def precise_polynomial_ridge(x, y, degree, l2, intercept, penalize_intercept, standardize):
    with mpmath.workdps(120):
        columns = np.array([[mpmath.mpf(value) ** k for k in range(1, degree + 1)] for value in x])
        spread = ((columns - columns.mean(axis=0)) ** 2).mean(axis=0) ** 0.5 if standardize else 1
        design = np.column_stack([columns / spread, np.full(len(x), mpmath.mpf(intercept))])
        penalty = np.diag([mpmath.mpf(l2)] * degree + [mpmath.mpf(l2 * penalize_intercept if intercept else 1)])
        theta = mpmath.lu_solve(mpmath.matrix(design.T @ design + penalty), mpmath.matrix(design.T @ y))
        coef = np.array(list(theta[:degree])) / spread
        return coef.astype(float), float(theta[degree])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxsl.FitWarning")
@pytest.mark.parametrize("options", DISTINCT, ids=name_of)
def test_polynomial_ridge_penalises_the_raw_coefficients(options):
    spread_out = np.linspace(2, 9, 12)
    for x, l2 in itertools.product([spread_out, np.tile(spread_out[::4], 4)], [0.0, 1e-3, 50.0]):
        fit = sl.fit(sl.LinearRegression(sl.Polynomial(5), l2, **options), x, Y[:12])
        assert_fit(fit, precise_polynomial_ridge(x, Y[:12], 5, l2 or 1e-50, **options), rtol=1e-7)


def test_polynomials_of_several_inputs_match_scikit_learn():
    expected = Ridge(0.3, solver="svd").fit(PolynomialFeatures(3, include_bias=False).fit_transform(X[:, :2]), Y)
    assert_fit(sl.fit(sl.LinearRegression(sl.Polynomial(3), 0.3), X[:, :2], Y), (expected.coef_, expected.intercept_))


def test_gaussian_bumps_and_plain_functions_are_bases():
    x = X[:, :1]
    bumps = np.exp(-((x - np.linspace(-1, 2, 5)) ** 2) / (2 * 0.7**2))
    assert_fit(sl.fit(sl.LinearRegression(sl.GaussianBumps(5, 0.7, -1, 2), 0.1), x, Y), ridge(bumps, Y, l2=0.1))
    assert_fit(sl.fit(sl.LinearRegression(jnp.sin), x, Y), ridge(np.sin(x), Y))


def test_one_penalty_per_column():
    l2 = np.array([0.1, 30, 2, 5])
    coef, intercept = ridge(X / np.sqrt(l2), Y, l2=1.0)
    assert_fit(sl.fit(sl.LinearRegression(l2=l2), X, Y), (coef / np.sqrt(l2), intercept))


@pytest.mark.slow
def test_a_tall_problem_matches_the_formula():
    rng = np.random.default_rng(1)
    x, y, weights = rng.normal(size=(5000, 60)), rng.normal(size=5000), rng.integers(0, 3, 5000).astype(float)
    assert_fit(sl.fit(sl.LinearRegression(l2=2.0), x, y, weights), ridge(x, y, weights, 2.0))
    x[:, 1] = x[:, 0]
    with pytest.warns(sl.FitWarning, match="rank_deficient"):
        assert_fit(sl.fit(sl.LinearRegression(), x, y, weights), ridge(x, y, weights))


def test_errors_and_likelihood_match_statsmodels_on_repeated_rows():
    rows = np.repeat(np.arange(20), WEIGHTS.astype(int))
    expected = sm.OLS(Y[rows], sm.add_constant(X[rows])).fit(method="qr")
    fit = sl.fit(sl.LinearRegression(), X, Y, WEIGHTS)
    error = expected.ssr / len(rows)
    assert_allclose([fit.train_error, fit.noise_sd, fit.log_likelihood], [error, error**0.5, expected.llf], rtol=1e-11)
    assert_allclose(fit.predict(X), expected.predict(sm.add_constant(X)), rtol=1e-11)
    assert fit.status == "converged"


def test_a_row_of_weight_zero_does_not_count_however_wild():
    x, y = (np.where(WEIGHTS > 0, values.T, 1e200).T for values in (X, Y))
    assert_fit(sl.fit(sl.LinearRegression(), x, y, WEIGHTS), ridge(X, Y, WEIGHTS))


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance", "standardize"), [("float32", 2e-3, False), ("float64", 1e-7, True)])
def test_the_pure_layer_composes_with_jit_vmap_and_grad(dtype, tolerance, standardize):
    x, x_new = X[:, 0], np.array([-0.5, 0.8])

    def prediction(l2, x, y, weights):
        model = sl.LinearRegression(sl.Polynomial(2), l2, standardize=standardize)
        return model.apply(model.train(KEY, x, y, weights)[0], x_new.astype(dtype)).sum()

    def expected(l2, y=Y):
        return ridge_predictions(powers(x, 2), y, powers(x_new, 2), WEIGHTS, l2=l2, standardize=standardize).sum()

    penalties = np.array([0.0, 0.5, 20.0])
    with jax.enable_x64(dtype == "float64"):
        function = jax.jit(jax.vmap(jax.value_and_grad(prediction, (0, 2)), (0, None, None, None)))
        values, (by_l2, by_y) = jax.device_get(function(*(a.astype(dtype) for a in (penalties, x, Y, WEIGHTS))))
    assert values.dtype == by_l2.dtype == dtype
    assert_allclose(values, [expected(l2) for l2 in penalties], rtol=tolerance)
    assert_allclose(by_l2, [derivative(expected, l2, 1e-4) for l2 in penalties], rtol=tolerance)
    assert_allclose(by_y[1], [expected(0.5, unit) for unit in np.eye(20)], atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("x", [DEPENDENT, WIDE], ids=["dependent", "wide"])
def test_the_gradient_in_l2_of_a_rank_deficient_fit(x, x64):
    y = Y[: len(x)]

    def total(l2):
        model = sl.LinearRegression(l2=l2)
        return model.coefficients(model.train(KEY, x, y)[0])[0].sum()

    penalties = np.array([0.0, 0.5])
    expected = [derivative(lambda l2: ridge(x, y, l2=l2)[0].sum(), l2, 1e-6) for l2 in penalties]
    assert_allclose(jax.jit(jax.vmap(jax.grad(total)))(penalties), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"l2": np.nan}, "l2"),
        ({"basis": 3}, "basis"),
        ({"solver": sl.SGD}, "solver"),
        ({"intercept": "no"}, "intercept"),
        ({"l2": [1.0, 2.0]}, "each of the 4 columns"),
        ({"basis": lambda x: x[:1]}, "basis must map"),
        ({"basis": lambda x: np.sin(x)}, "jax.numpy"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        sl.fit(sl.LinearRegression(**arguments), X, Y)


def test_a_driver_inside_jit_points_to_the_pure_layer():
    with pytest.raises(ValueError, match="pure layer"):
        jax.jit(lambda y: sl.fit(sl.LinearRegression(), X, y).coef)(Y)
