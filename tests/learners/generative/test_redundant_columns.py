"""LDA and QDA ignore redundant columns where those would make the fit singular."""

import jax
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import datasets
from sklearn.covariance import shrunk_covariance
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import jaxsl as sl

pytestmark = pytest.mark.filterwarnings("ignore:The fit ended with status rank_deficient")
each_kind = pytest.mark.parametrize("kind", [sl.LDA, sl.QDA])

RNG = np.random.default_rng(0)
Y = np.arange(120) % 2
A, B = (RNG.normal(size=(120, 2)) * (1 + Y[:, None]) + Y[:, None]).T
X = np.column_stack([np.full(120, 0.1), A, np.eye(3)[RNG.integers(3, size=120)], 3 * A - 7, B])
KEPT, DROPPED = [1, 2, 3, 6], [0, 4, 5]


def gaussians(kind, x):
    """The classes' means and covariances, by NumPy. The classes are of one size."""
    covariances = [np.cov(x[k == Y].T, ddof=0) for k in (0, 1)]
    return [x[k == Y].mean(axis=0) for k in (0, 1)], covariances if kind is sl.QDA else [sum(covariances) / 2] * 2


def densities(kind, rows):
    return np.transpose([*map(scipy.stats.multivariate_normal.pdf, [rows[:, KEPT]] * 2, *gaussians(kind, X[:, KEPT]))])


@pytest.mark.slow
@each_kind
def test_the_fit_is_that_without_the_redundant_columns(kind, tmp_path):
    with pytest.warns(sl.FitWarning, match="rank_deficient.*LDA or QDA ignored"):
        fit = sl.fit(kind(), X, Y)
    fit.save(tmp_path / "fit.npz")
    rows = X + RNG.normal(size=X.shape)  # these break the relations, which shows that the later columns were dropped
    assert_allclose(sl.load(tmp_path / "fit.npz").densities(rows), densities(kind, rows), rtol=1e-9)
    means, covariances = gaussians(kind, X)
    assert_allclose(fit.means, means, atol=1e-12)
    assert_allclose(fit.covariances, covariances, atol=1e-12)
    x = fit.sample(20_000)[0]
    assert_array_equal(x[:, 0], 0.1)
    assert_allclose([x[:, 2:5].sum(axis=1) - 1, x[:, 5] - (3 * x[:, 1] - 7)], 0, atol=1e-12)
    assert (np.abs(x.mean(axis=0) - X.mean(axis=0))[1:] < 4 * X.std(axis=0)[1:] / np.sqrt(20_000)).all()


def test_coefficients_and_bayes_error_are_those_of_the_kept_columns():
    fit, peer = sl.fit(sl.LDA(), X, Y), LinearDiscriminantAnalysis(solver="lsqr").fit(X[:, KEPT], Y)
    assert_array_equal(fit.coef[DROPPED], 0)
    assert_allclose(np.r_[fit.coef[KEPT], fit.intercept], np.r_[peer.coef_[0], peer.intercept_], rtol=1e-9)
    distance = np.sqrt(peer.coef_[0] @ (peer.means_[1] - peer.means_[0]))
    assert_allclose(sl.bayes_error(fit.as_source(30)).value, scipy.stats.norm.sf(distance / 2), rtol=1e-9)


@each_kind
@pytest.mark.parametrize(("scale", "shift"), [(np.logspace(-20, 20, 7), 0), (1, 1e6)], ids=["units", "offset"])
def test_units_and_offsets_do_not_matter(kind, scale, shift):
    fit, expected = sl.fit(kind(), X * scale + shift, Y), densities(kind, X)
    assert fit.status == "rank_deficient"
    assert_allclose(fit.predict_proba(X * scale + shift)[:, 1], expected[:, 1] / expected.sum(axis=1), atol=1e-8)


def test_digits_match_scikit_learn():
    x, y = datasets.load_digits(return_X_y=True)
    varying = x[:, np.ptp(x, axis=0) > 0]
    peer = LinearDiscriminantAnalysis(solver="lsqr").fit(varying, y)
    assert_allclose(sl.fit(sl.LDA(), x, y).predict_proba(x), peer.predict_proba(varying), atol=1e-8)


@each_kind
def test_each_fit_of_a_batch_has_its_own_status(kind, x64):
    def changed(column, values):
        return np.where(np.arange(7) == column, values[:, None], X)

    ones, all_but_one = np.ones(120), 1.0 * (np.arange(120) > 0)
    cases = [
        ("converged", RNG.normal(size=X.shape), ones),
        ("rank_deficient", X, ones),
        ("rank_deficient", 0 * X, ones),
        ("rank_deficient", changed(0, all_but_one), all_but_one),  # the column varies only at weight 0
        (
            "rank_deficient",
            X + 1e9 * Y[:, None] * np.isin(np.arange(7), [2, 6]) - 1e9 * Y[:, None] * (np.arange(7) == 4),
            ones,
        ),
        ("singular", changed(0, Y), ones),  # constant within each class, but not over all rows
        ("singular", changed(5, A + Y), ones),
        ("singular", RNG.normal(size=X.shape), 1.0 * (np.arange(120) < 6)),  # too few rows
        ("singular" if kind is sl.QDA else "rank_deficient", changed(6, B * Y), ones),
    ]
    expected, x, weights = zip(*cases, strict=True)
    train = jax.jit(jax.vmap(lambda x, weights: kind(n_classes=2).train(jax.random.key(0), x, Y, weights)))
    params, info = train(np.stack(x), np.stack(weights))
    assert tuple(map(sl.Status.from_code, info.status)) == expected
    assert np.isfinite(params.whitener).all()
    # Classes that lie far apart along two columns do not make one of them look like a copy of the other.
    assert np.flatnonzero(np.diagonal(params.whitener[4, 0])).tolist() == KEPT


def test_shrinkage_keeps_every_column():
    fit = sl.fit(sl.LDA(shrinkage=0.2), X, Y)
    covariance = gaussians(sl.LDA, X)[1][0]
    assert fit.status == "converged"
    assert_allclose(fit.covariances[0], shrunk_covariance(covariance, 0.2), atol=1e-12)


@pytest.mark.parametrize("columns", [KEPT, range(7)], ids=["full rank", "redundant"])
def test_the_gradient_in_the_weights_equals_finite_differences(columns, x64):
    model, x, direction = sl.QDA(n_classes=2), X[:, columns], RNG.normal(size=120)

    def score(step):
        return model.apply(model.train(jax.random.key(0), x, Y, 1 + step * direction)[0], x)[:, 0].sum()

    both = jax.jit(jax.value_and_grad(score))
    assert_allclose(both(0.0)[1], (both(1e-5)[0] - both(-1e-5)[0]) / 2e-5, rtol=1e-6)


@pytest.mark.slow
def test_folds_and_bootstraps_equal_those_without_the_redundant_columns():
    for fitter, run in (
        ("lda", lambda x: sl.cross_validate(sl.LDA(), x, Y, loss="log")),
        ("qda", lambda x: sl.bias_variance(sl.QDA(), sl.Resampled(x, Y, x[:9], Y[:9]), replicates=16, loss="brier")),
    ):
        full, reduced = run(X), run(X[:, KEPT])
        assert (list(full.fitted_by), list(reduced.fitted_by)) == (["plain"], [fitter])
        assert full.counts["rank_deficient"] == reduced.counts["converged"] > 0
        assert_allclose([full.error, full.train_error], [reduced.error, reduced.train_error], rtol=1e-8)
