import jax
import numpy as np
import pytest
import scipy.integrate
import scipy.special
import scipy.stats

import jaxsl as sl
from jaxsl import decision, problems

COSTS = np.array([[0.1, 1.0], [4.0, -0.2]])
SHARED = [[0, 0], [1, 2]], [[2, 0.5], [0.5, 1]], [0.7, 0.3]


def test_posterior_is_bayes_rule_even_for_tiny_likelihoods():
    np.testing.assert_allclose(sl.posterior([[1, 3], [5e-324, 1.5e-323]], [2 / 3, 1 / 3]), [[0.4, 0.6]] * 2)


def test_costs_are_indexed_by_truth_and_then_decision():
    proba = [[0.9, 0.1], [0.7, 0.3]]
    np.testing.assert_allclose(decision.conditional_risk(proba, [[0, 1], [4, 0]]), [[0.4, 0.9], [1.2, 0.7]])
    assert sl.decide(proba, [[0, 1], [4, 0]]).tolist() == [0, 1]
    assert sl.decide(proba, [[0, 1], [4, 0]], reject_cost=0.5).tolist() == [0, 2]
    assert sl.decide([1, 1e-20], [[0, 1], [1e30, 0]]) == 1
    assert decision.error_probability([[1, 1e-30], [0.3, 0.7]]).tolist() == [1e-30, 0.3]


def test_ties_go_to_the_first():
    assert sl.decide([[0.2, 0.4, 0.4], [0.1, 0.7, 0.2]]).tolist() == [1, 1]
    assert sl.decide([0.1, 0.7, 0.2], reject_cost=0.3) == 1  # 0.1 + 0.2 > 0.3 in floating point


def test_the_rejection_curve_is_what_decide_gives():
    rng = np.random.default_rng(0)
    proba, y, weights = rng.dirichlet([1, 1, 1], 20)[rng.integers(0, 20, 80)], rng.integers(0, 3, 80), rng.random(80)
    curve = decision.rejection_curve(proba, np.array(list("abc"))[y], weights, classes=list("abc"))
    expected = decision.rejection_curve(proba, weights=weights).error
    assert curve.rejected[0] == 0
    for cost, rejected, error, doubt in zip(*curve, expected, strict=True):
        kept = (chosen := sl.decide(proba, reject_cost=cost)) < 3
        assert rejected == pytest.approx(np.average(~kept, weights=weights))
        assert error == pytest.approx(np.average(chosen != y, weights=weights * kept))
        assert doubt == pytest.approx(np.average(1 - proba.max(axis=1), weights=weights * kept))


@pytest.mark.parametrize("shift", [-2, 0, 2])
def test_the_threshold_is_the_best_of_all(shift):
    rng = np.random.default_rng(1)
    y, weights = rng.integers(0, 2, 60), rng.integers(0, 3, 60)
    x = np.round(rng.normal(shift * y, 1), 1)

    def risk(value, below, above):
        return np.average(COSTS[y, np.where(x > value, above, below)], weights=weights)

    found = decision.best_threshold(x, y, COSTS, weights)
    assert found.risk == pytest.approx(risk(*found[:3]))
    assert found.risk == pytest.approx(min(risk(value, k, 1 - k) for value in x for k in (0, 1)))


def test_hyperplane_geometry():
    plane, points = decision.Hyperplane([3, 4], -10), np.array([[0, 0], [6, 8], [2, 1]])
    np.testing.assert_allclose(plane.signed_distance(points), [-2, 8, 0], atol=1e-14)
    np.testing.assert_allclose(plane.project(points), [[1.2, 1.6], [1.2, 1.6], [2, 1]])
    assert (plane.distance_from_origin, plane.signed_distance([0, 0])) == (2, -2)


def test_a_logistic_fit_has_a_hyperplane_unless_it_has_a_basis():
    x, y = [0, 1, 2, 3], [0, 1, 0, 1]
    assert sl.fit(sl.LogisticRegression(), x, y).hyperplane.project([7]).item() == pytest.approx(1.5)
    with pytest.raises(ValueError, match="linear in the inputs"):
        _ = sl.fit(sl.LogisticRegression(basis=jax.numpy.sin), x, y).hyperplane


def test_bayes_error_for_a_shared_covariance():
    distance = np.sqrt([1, 2] @ np.linalg.solve(SHARED[1], [1, 2]))
    cut = distance / 2 + np.log(0.7 / 0.3) / distance
    expected = 0.7 * scipy.stats.norm.sf(cut) + 0.3 * scipy.stats.norm.cdf(cut - distance)
    assert sl.bayes_error(problems.gaussian_classes(*SHARED)) == (pytest.approx(expected, rel=1e-12), 0, "closed form")
    far = sl.bayes_error(problems.gaussian_classes([0, 40], 1)).value
    assert far == pytest.approx(scipy.stats.norm.sf(20), rel=1e-9, abs=0)


@pytest.mark.parametrize(("mean", "variance"), [(2, 4), (-1, 0.2), (0, 3), (0, 1), (1, 1 + 1e-15)])
@pytest.mark.parametrize("reject_cost", [None, 0.5])
def test_bayes_risk_in_one_dimension_matches_quadrature(mean, variance, reject_cost):
    x = np.linspace(-20, 20, 100_001)
    joint = scipy.stats.norm.pdf(x[:, None], [0, mean], np.sqrt([1, variance])) * [0.8, 0.2]
    least = np.minimum((joint @ COSTS).min(axis=1), (reject_cost or 99) * joint.sum(axis=1))
    risk = decision.bayes_risk(problems.gaussian_classes([0, mean], [1, variance], [0.8, 0.2]), COSTS, reject_cost)
    assert risk == (pytest.approx(scipy.integrate.trapezoid(least, x), abs=1e-7), 0, "closed form")


@pytest.mark.slow
def test_monte_carlo_matches_the_closed_form_with_an_honest_standard_error():
    exact = decision.bayes_risk(problems.gaussian_classes([0, 2], [1, 3]), COSTS, 0.4).value
    with_an_idle_input = problems.gaussian_classes([[0, 0], [2, 0]], [np.eye(2), np.diag([3, 1])])
    found = [decision.bayes_risk(with_an_idle_input, COSTS, 0.4, draws=2000, seed=seed) for seed in range(60)]
    assert {estimate.method for estimate in found} == {"Monte Carlo"}
    z = np.array([(estimate.value - exact) / estimate.stderr for estimate in found])
    assert abs(z.mean()) < 4 / np.sqrt(60)
    assert abs(z.std() - 1) < 4 / np.sqrt(120)


def test_bayes_error_of_a_logistic_truth():
    z = np.linspace(-10, 10, 100_001)
    exact = scipy.integrate.trapezoid(scipy.stats.norm.pdf(z) * scipy.special.expit(-abs(0.5 + 5 * z)), z)
    found = sl.bayes_error(problems.logistic(coef=[3, -4], intercept=0.5))
    assert abs(found.value - exact) < 4 * found.stderr


@pytest.mark.slow
def test_zero_one_noise_is_the_bayes_error():
    problem = problems.gaussian_classes(*SHARED, n_train=400, n_test=20_000)
    study = sl.bias_variance(sl.LDA(), problem, replicates=30)
    assert abs(study.noise - sl.bayes_error(problem).value) < 4 * study.test_stderr.noise
    assert 0 < study.error - study.noise < 0.005  # so the training sets follow the same law


@pytest.mark.usefixtures("x64")
def test_the_built_in_problems():
    x1 = np.linspace(-3, 3, 5)
    x2 = np.sqrt(x1**2 + 8 * np.log(1.5) / 3) * (-1) ** np.arange(5)
    np.testing.assert_allclose(problems.hyperbolas().posterior(np.column_stack([x1, x2])), 0.5)
    fish, key = problems.fish(n_train=30, stratify=True), jax.random.key(0)
    assert fish.classes == ("salmon", "sea bass")
    assert np.bincount(jax.jit(lambda: fish.sample(key, key).y)()).tolist() == [20, 10]
    rare = problems.gaussian_classes([0, 1, 2], 1, [0.001, 0.998, 0.001], n_train=10, stratify=True)
    assert np.bincount(jax.jit(lambda: rare.sample(key, key).y)()).tolist() == [1, 8, 1]


@pytest.mark.slow
def test_generalization_error_of_a_classifier():
    fit, problem = sl.fit(sl.LDA(), [0, 1, 2, 3], [0, 0, 1, 1]), problems.gaussian_classes([0, 2], 1)
    error, bayes = scipy.stats.norm.sf([1.5, 0.5]).mean(), scipy.stats.norm.sf(1)
    for found, exact in zip(fit.generalization_error(problem), (error, bayes, error - bayes), strict=True):
        assert abs(found.value - exact) < 4 * found.stderr
    assert sl.bayes_error(fit.as_source(10)) == (pytest.approx(scipy.stats.norm.sf(2)), 0, "closed form")
    with pytest.raises(ValueError, match="classes"):
        fit.generalization_error(problems.gaussian_classes([0, 1, 2], 1))


def test_generalization_error_of_a_regression():
    found = sl.fit(sl.LinearRegression(), [0, 1], [1, 1]).generalization_error(problems.sine(noise_sd=0.3))
    assert found == tuple((pytest.approx(value), 0, "test points") for value in (1.59, 0.09, 1.5))
    assert sl.bayes_error(problems.sine(noise_sd=0.3)).value == pytest.approx(0.09)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sl.posterior([[1, 1], [0, 1]], [1, 0]), "evidence is 0 in row 1"),
        (lambda: sl.posterior([-1, 1], [0.5, 0.5]), "likelihood"),
        (lambda: sl.posterior([1, 1, 1], [0.5, 0.5]), "2 classes"),
        (lambda: sl.decide([[0.5, 0.5], [0.5, np.nan]]), r"sum to 1.*at \[1\]"),
        (lambda: sl.decide([0.5, 0.5], costs=[0, 1]), "shape"),
        (lambda: sl.decide([0.5, 0.5], reject_cost=np.nan), "reject_cost"),
        (lambda: decision.rejection_curve([[0.5, 0.5]], ["a"]), "classes"),
        (lambda: decision.best_threshold([1, 2, 3], [0, 1, 2]), "two classes"),
        (lambda: decision.Hyperplane([0, 0], 1), "no hyperplane"),
        (lambda: sl.bayes_error(sl.Resampled([1, 2, 3], ["a", "b", "a"])), "real data"),
        (lambda: decision.bayes_risk(problems.sine()), "classes"),
        (lambda: problems.gaussian_classes([[0, 0], [1, 1]], [[1, 2], [2, 1]]), "positive definite"),
        (lambda: problems.gaussian_classes([0, 1], [1, 1, 1]), "shape"),
        (lambda: problems.gaussian_classes([0, 1], 1, [0.5, 0.4]), "sum to 1"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()
