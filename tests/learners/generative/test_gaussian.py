import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from sklearn import datasets
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import NearestCentroid

import jaxsl as sl

MODELS = [sl.LDA(), sl.QDA(), sl.NaiveBayes(), sl.NearestMean()]
each_model = pytest.mark.parametrize("model", MODELS, ids=lambda model: model.name)
X, Y = datasets.load_iris(return_X_y=True)
CANCER = datasets.load_breast_cancer(return_X_y=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer"])
def test_probabilities_match_scikit_learn(name):
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    z = (x - x.mean(axis=0)) / x.std(axis=0)  # the models do not depend on units, but the peer's rank test does
    qda = QuadraticDiscriminantAnalysis(tol=1e-12, store_covariance=True).fit(z, y)
    peers_ddof = np.allclose(qda.covariance_[0], np.cov(z[y == 0].T, ddof=1))  # it changed between versions
    for model, peer in [
        (sl.LDA(), LinearDiscriminantAnalysis(solver="lsqr").fit(z, y)),
        (sl.QDA(ddof=int(peers_ddof)), qda),
        (sl.NaiveBayes(), GaussianNB(var_smoothing=0).fit(z, y)),
    ]:
        np.testing.assert_allclose(sl.fit(model, x, y).predict_proba(x), peer.predict_proba(z), rtol=0, atol=1e-6)


def test_nearest_mean_matches_scikit_learn():
    np.testing.assert_array_equal(sl.fit(sl.NearestMean(), X, Y).predict(X), NearestCentroid().fit(X, Y).predict(X))


@pytest.mark.slow
@pytest.mark.parametrize("model", [sl.LDA(ddof=1), sl.QDA(ddof=1)], ids=["lda", "qda"])
def test_published_vowel_errors(model, reference, published):
    data = pd.read_csv(reference / "esl_vowel.csv")
    train, test = data[data.train == 1], data[data.train == 0]
    fit = sl.fit(model, train.filter(like="x"), train.y)
    errors = fit.train_error, np.mean(fit.predict(test.filter(like="x")) != test.y)
    case = published["esl_vowel"][model.name.lower()]
    assert (np.abs(np.subtract(errors, case["published"])) <= case["printed_abs_tol"]).all()


def test_published_duda_hart_stork_boundary(reference, published):
    data = pd.read_csv(reference / "dhs_example1.csv")
    fit = sl.fit(sl.QDA(), data[["x1", "x2"]], data["class"])
    x1 = np.arange(4.0)
    low, high = (np.diff(fit.discriminants(np.column_stack([x1, np.full(4, x2)])))[:, 0] for x2 in (0, 1))
    boundary = np.polynomial.polynomial.polyfit(x1, low / (low - high), 2)  # the log-odds are linear in x2
    case = published["dhs_example1"]["boundary"]
    assert (np.abs(boundary - case["published"]) <= case["printed_abs_tol"]).all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [sl.LDA, sl.QDA])
def test_every_part_of_a_fit_matches_the_formulas(kind):
    priors, weights = [0.2, 0.3, 0.5], np.random.default_rng(0).integers(0, 4, len(X))
    fit = sl.fit(kind(priors, shrinkage=0.25, ddof=1), X, Y, weights)
    rows = [np.repeat(X[k == Y], weights[k == Y], axis=0) for k in range(3)]
    covariances = [np.cov(part.T) for part in rows]
    if kind is sl.LDA:
        covariances = [np.average(covariances, axis=0, weights=[len(part) - 1 for part in rows])] * 3
    covariances = [0.75 * c + 0.25 * np.trace(c) / 4 * np.eye(4) for c in covariances]
    means = [part.mean(axis=0) for part in rows]
    densities = np.transpose([*map(scipy.stats.multivariate_normal.pdf, [X] * 3, means, covariances)])
    np.testing.assert_allclose(fit.priors, priors)
    np.testing.assert_allclose(fit.means, means)
    np.testing.assert_allclose(fit.covariances, covariances)
    np.testing.assert_allclose(fit.densities(X), densities, rtol=1e-9)
    np.testing.assert_allclose(fit.evidence(X), densities @ priors, rtol=1e-9)
    np.testing.assert_allclose(fit.posteriors(X), sl.posterior(densities, priors), rtol=1e-9)


@each_model
def test_rows_of_weight_zero_never_matter(model):
    weights = np.arange(len(X)) % 3
    spoilt = np.where(weights[:, None] == 0, 1e300, X)
    fits = sl.fit(model, X, Y, weights), sl.fit(model, spoilt, np.where(weights == 0, 1, Y), weights)
    np.testing.assert_array_equal(*(fit.predict_log_proba(X) for fit in fits))


@each_model
def test_a_missing_class_has_probability_zero(model):
    with pytest.warns(sl.FitWarning, match="missing_class"):
        fit = sl.fit(model, X, Y, Y > 0)
    proba = fit.predict_proba(X)
    assert (proba[:, 0] == 0).all()
    np.testing.assert_allclose(proba.sum(axis=1), 1)
    assert fit.train_error < 0.12


@each_model
@pytest.mark.usefixtures("x64")
def test_the_generative_loss_is_stationary_at_the_fit(model):
    weights = 1.0 + np.arange(len(X)) % 3

    @jax.jit
    def gradients(x, y):
        def total(params):
            return weights @ model.loss(model.discriminants(params, x), y)

        params = dataclasses.replace(model, n_classes=3).train(jax.random.key(0), x, y, weights)[0]
        moved = params._replace(whitener=1.01 * params.whitener)
        return [jnp.concatenate([*map(jnp.ravel, jax.tree.leaves(jax.grad(total)(at)))]) for at in (params, moved)]

    at_fit, nearby = gradients(X, Y)
    assert np.abs(at_fit).max() < 1e-9
    assert np.abs(nearby).max() > 0.1


def test_qda_does_not_depend_on_units():
    x, y = CANCER
    proba = sl.fit(sl.QDA(), x, y).predict_proba(x)
    for scale in 1e-3, np.logspace(-30, 30, 30):
        np.testing.assert_allclose(sl.fit(sl.QDA(), x * scale, y).predict_proba(x * scale), proba, atol=1e-8)


@pytest.mark.parametrize("scale", [(1, 1), (1e-9, 0.3), (0.1, 1e9 / 7)])
@pytest.mark.parametrize("line", [[[0, 0], [1, 1], [2, 2]], [[0, 0.1], [1, 0.1], [2, 0.1]]])
def test_a_class_on_a_line_is_singular_until_shrunk(line, scale):
    x, y = np.array([*line, [5, 0], [6, 2], [7, 1]]) * scale, [0, 0, 0, 1, 1, 1]
    with pytest.raises(sl.FitError, match=r"singular.*shrinkage"):
        sl.fit(sl.QDA(), x, y)
    assert sl.fit(sl.QDA(shrinkage=0.1), x, y).status == "converged"


def test_float32_centres_before_it_rounds():
    fit = sl.fit(sl.QDA(), X + 1.7e9, Y, dtype="float32")
    assert fit.params.whitener.dtype == np.float32
    np.testing.assert_allclose(fit.predict_proba(X + 1.7e9), sl.fit(sl.QDA(), X, Y).predict_proba(X), atol=1e-4)


@pytest.mark.parametrize("model", [sl.LDA(), sl.NearestMean()], ids=["lda", "nearest"])
def test_coefficients_give_the_log_odds(model):
    x, y = CANCER
    fit = sl.fit(model, x, y)
    log_odds = np.diff(fit.predict_log_proba(x))[:, 0]
    np.testing.assert_allclose(x @ fit.coef + fit.intercept, log_odds, atol=1e-8)
    np.testing.assert_allclose(fit.hyperplane.signed_distance(x) * np.linalg.norm(fit.coef), log_odds, atol=1e-8)


def test_samples_have_the_fitted_moments():
    fit, n = sl.fit(sl.QDA([0.2, 0.3, 0.5]), X, np.array(["a", "b", "c"])[Y]), 30_000
    x, y = fit.sample(n, seed=1)
    assert not np.array_equal(x, fit.sample(n, seed=2)[0])
    for label, prior, mean, covariance in zip("abc", fit.priors, fit.means, fit.covariances, strict=True):
        rows, variances = x[y == label], np.diagonal(covariance)
        assert abs(len(rows) - n * prior) < 4 * np.sqrt(n * prior * (1 - prior))
        assert (np.abs(rows.mean(axis=0) - mean) < 4 * np.sqrt(variances / len(rows))).all()
        stderr = np.sqrt((np.outer(variances, variances) + covariance**2) / len(rows))
        assert (np.abs(np.cov(rows.T) - covariance) < 4 * stderr).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sl.LDA(priors=[0.5, 0.6]), "sum to 1"),
        (lambda: sl.QDA(shrinkage=1.5), "shrinkage"),
        (lambda: sl.QDA(ddof=-1), "ddof"),
        (lambda: sl.fit(sl.LDA([0.5, 0.5]), X, Y), "each of the 3 classes"),
        (lambda: sl.fit(sl.QDA(), X, Y).hyperplane, "two classes"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()
