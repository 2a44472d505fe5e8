import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxsl as sl
from tests.fast_and_plain import assert_folds_agree, assert_studies_agree, plain

RNG = np.random.default_rng(0)
X = RNG.normal(size=(30, 3))
Y = X[:, 0] + RNG.normal(size=30)


class Keeps(sl.Model):
    """Its parameters are what it was given."""

    heeds_weights = True

    def train(self, key, x, y, weights):
        return (jax.random.uniform(key), y, weights), None

    def apply(self, params, x):
        return jnp.full(len(x), params[2] @ params[1] / params[2].sum())


@pytest.mark.slow
def test_members_get_their_own_keys_and_rows(x64):
    key, rows, weights = jax.random.key(3), np.arange(8.0), np.array([1, 0, 1, 1, 0, 1, 1, 1.0])
    for scheme, count in ("bootstrap", 6), ("subsample", 3), (None, 6):
        draws, y, kept = sl.Bagging(Keeps(), 2000, scheme).train(key, rows, rows, weights)[0]
        assert draws[7] == jax.random.uniform(jax.random.fold_in(key, 7))
        assert ((kept > 0).sum(axis=1) == count).all()
        assert np.array_equal(kept[kept > 0], weights[y[kept > 0].astype(int)])
        times = np.array([((y == row) & (kept > 0)).sum(axis=1) for row in rows])
        assert_allclose(times.mean(axis=1), (weights > 0) * count / 6, atol=4 / 2000**0.5)
        assert (times.max() > 1) == (scheme == "bootstrap")


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["bootstrap", "subsample"])
def test_trees_take_counts_as_copies_and_rows_of_weight_0_change_nothing(scheme):
    tree, weights = sl.Tree(max_features=2), RNG.integers(3, size=30)
    with_counts = sl.fit(sl.Bagging(tree, 5, scheme), X, Y, weights).predict(X)
    with_copies = sl.fit(sl.Bagging(plain(tree), 5, scheme), X[weights > 0], Y[weights > 0], weights[weights > 0])
    assert_allclose(with_counts, with_copies.predict(X))


def test_the_variance_and_diversity_of_bagged_means_follow_their_formulas():
    """A bootstrap's mean scatters about the sample's with variance sigma^2 (n - 1) / n^2."""
    n, members = 10, np.array([1, 2, 8])
    source = sl.Simulated(lambda x: 0 * x[:, 0], np.arange(n), noise_sd=1.0)
    study = sl.bias_variance(sl.Bagging(Keeps()), source, grid={"members": members}, replicates=20_000)
    scatter = (n - 1) / n**2
    assert np.all(np.abs(study.variance - 1 / n - scatter / members) < 4 * study.stderr.variance)
    for name, expected in ("diversity", scatter * (1 - 1 / members)), ("member_variance", 1 / n + scatter):
        assert np.all(np.abs(study.details[name] - expected) <= 4 * study.details_stderr[name])
        assert np.all(study.details_stderr[name] < 0.02 * (1 / n + scatter))
    assert "diversity" in str(study)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "source", "options"),
    [
        (sl.Tree(3, task="classification"), sl.Resampled(X, Y > 0), {"loss": "brier"}),
        (sl.LinearRegression(l2=1.0), sl.problems.linear(12, 2, n_test=9), {}),
    ],
)
def test_one_ensemble_gives_every_size(model, source, options):
    study = assert_studies_agree("ensemble_prefixes", sl.Bagging(model), source, {"members": [1, 4]}, **options)
    assert study.details["diversity"][0] == 0 < study.details["diversity"][1]


@pytest.mark.slow
def test_one_ensemble_serves_every_size_in_a_fold():
    assert_folds_agree("ensemble_prefixes", sl.Bagging(sl.NearestNeighbors(2)), X, Y, {"members": [1, 3]}, folds=4)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["bootstrap", "subsample"])
def test_padded_rows_leave_an_ensemble_as_it_is_alone(scheme):
    model = sl.Bagging(sl.LinearRegression(solver=sl.SGD(tol=None, max_epochs=2)), 3, scheme)
    in_grid = sl.bias_variance(model, sl.problems.sine(n_test=5), grid={"n_train": [11, 20]}, replicates=64)
    assert_allclose(in_grid.error[0], sl.bias_variance(model, sl.problems.sine(11, n_test=5), replicates=64).error)


@pytest.mark.slow
def test_an_ensemble_beside_a_single_model_is_saved_resumed_and_compared(tmp_path):
    models = {"one": sl.LinearRegression(), "many": sl.Bagging(sl.LinearRegression(), 3)}
    source, path = sl.problems.linear(20, 2, n_test=30), tmp_path / "run.npz"
    for replicates in 64, 128:
        study = sl.bias_variance(models, source, grid={"l2": [0.5]}, replicates=replicates, checkpoint=path)
    assert np.isnan(study.details["diversity"][0]) and study.details["diversity"][1] > 0
    assert sl.load(path).to_dict() == study.to_dict()
    gap = study.compare({"model": "many"}, {"model": "one"}).variance
    assert gap == pytest.approx(np.diff(study.variance[:, 0]).item())


@pytest.mark.slow
def test_only_the_whole_training_set_can_lack_a_class(x64):
    model, labels = sl.Bagging(sl.Tree(task="classification", n_classes=3), 20), np.append(np.arange(29) % 2, 2)
    for weights, status in (np.ones(30), "converged"), (labels < 2, "missing_class"):
        assert sl.Status.from_code(model.train(jax.random.key(0), X, labels, 1.0 * weights)[1].status) == status


class HasL1(sl.Model):
    l1: float = 1.0

    def train(self, key, x, y, weights):
        return self.l1, None

    def apply(self, params, x):
        return jnp.full(len(x), params)


@pytest.mark.parametrize("scheme", ["bootstrap", "subsample"])
def test_a_model_that_might_count_rows_of_weight_0_is_not_given_them(scheme):
    with pytest.raises(ValueError, match="heeds_weights = True"):
        sl.fit(sl.Bagging(HasL1(), 2, scheme), [1, 2, 3, 4], [1, 2, 3, 4], [1.4, 1.4, 1, 1])


@pytest.mark.slow
def test_a_bare_key_reaches_every_model_that_has_the_field_and_does_not_tune_it():
    def varies(models, key, values, source=None):
        study = sl.bias_variance(models, source or sl.problems.sine(n_test=5), grid={key: values}, replicates=8)
        return (np.ptp(study.error, axis=-1) > 0).tolist()

    tuned = sl.Tuned(sl.LinearRegression(sl.Polynomial(1)), {"l2": [0.1, 1]}, folds=2)
    both = {"tuned": tuned, "fixed": sl.LinearRegression(sl.Polynomial(1))}
    assert varies({"own": HasL1(), "linear": sl.LinearRegression()}, "l1", [1, 2]) == [True, True]
    assert varies(tuned, "degree", [0, 1])
    assert varies(both, "degree", [0, 1]) == [True, True]
    assert varies(both, "l2", [0, 1]) == [False, True]
    assert varies(both, "basis.degree", [0, 1]) == [True, True]
    with pytest.raises(ValueError, match="Tuned chooses it"):
        varies(tuned, "l2", [1, 2])
    with pytest.raises(ValueError, match=r"ambiguous.*'source.scheme' or 'model.scheme'"):
        varies(sl.Bagging(HasL1(), 2), "scheme", ["bootstrap", "subsample"], sl.Resampled([1, 2, 3, 4], [1, 2, 3, 5]))
