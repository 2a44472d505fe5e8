import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model, model_selection, neighbors

import jaxsl as sl
from jaxsl.data.arrays import TrainingSet
from jaxsl.studies.selection.inner_folds import draw_folds

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 4))
Y = X @ [2.0, -1.0, 0.0, 0.0] + RNG.normal(size=60)
CLASSES = (Y + RNG.normal(size=60) > 0).astype(int)
FOLDS = np.arange(60) % 3
SPLITTER = model_selection.PredefinedSplit(FOLDS)


class Shrunk(sl.Model):
    """A share of the mean, which is cheap to compile."""

    share: float = 1.0
    heeds_weights = True

    def train(self, key, x, y, weights):
        return self.share * (weights @ y) / weights.sum(), None

    def apply(self, params, x):
        return jnp.full(len(x), params)


class Neighbours(sl.Model):
    k: int = 1
    heeds_weights = True

    def train(self, key, x, y, weights):
        return (jnp.where(weights[:, None] > 0, x, jnp.inf), y), None

    def apply(self, params, x):
        distances = ((x[:, None] - params[0][None]) ** 2).sum(axis=-1)
        return params[1][jnp.argsort(distances, axis=1)[:, : self.k]].mean(axis=1)


def inner_splitter(x, y, count, stratify=False):
    """The folds that a Tuned model draws under seed 0."""
    with jax.enable_x64(True):
        key = jax.random.split(jax.random.key(0))[0]
        numbers = jax.jit(draw_folds, static_argnums=(2, 3, 4))(
            key, TrainingSet(x, y, 1 + 0 * y), count, stratify, True
        )
        return model_selection.PredefinedSplit(np.asarray(numbers))


@pytest.mark.slow
def test_tuned_over_a_static_and_a_traced_key_equals_grid_search(tmp_path):
    x, l2 = X[:, :1], [30.0, 0.1]
    y = x[:, 0] ** 2 + Y / 10
    fit = sl.fit(sl.Tuned(sl.LinearRegression(sl.Polynomial(1)), {"l2": l2, "degree": [1, 2]}, folds=3), x, y)
    searches = [
        model_selection.GridSearchCV(
            linear_model.Ridge(), {"alpha": l2}, cv=inner_splitter(x, y, 3), scoring="neg_mean_squared_error"
        ).fit(powers, y)
        for powers in (x, np.c_[x, x**2])
    ]
    assert_allclose(fit.cv_errors.T, [-search.cv_results_["mean_test_score"] for search in searches], rtol=1e-9)
    assert fit.best == {"l2": 0.1, "degree": 2} and "degree = 2" in str(fit)
    assert_allclose(fit.coef, searches[1].best_estimator_.coef_, rtol=1e-9)
    fit.save(tmp_path / "fit.npz")
    assert_allclose(sl.load(tmp_path / "fit.npz").predict(x), searches[1].predict(np.c_[x, x**2]), rtol=1e-9)


@pytest.mark.slow
def test_a_tuned_classifier_equals_grid_search():
    l2, labels = np.array([100.0, 0.5, 0.001]), np.array(["no", "yes"])[CLASSES]
    fit = sl.fit(sl.Tuned(sl.LogisticRegression(), {"l2": l2}, folds=3, loss="log"), X, labels)
    splitter = inner_splitter(X, CLASSES, 3, stratify=True)
    peer = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12)
    search = model_selection.GridSearchCV(peer, {"C": 0.5 / l2}, cv=splitter, scoring="neg_log_loss").fit(X, labels)
    assert_allclose(fit.cv_errors, -search.cv_results_["mean_test_score"], rtol=1e-7)
    assert fit.best == {"l2": l2[search.best_index_]}
    assert_allclose(fit.predict_proba(X), search.predict_proba(X), rtol=1e-7)
    assert np.ptp([CLASSES[test].sum() for _, test in splitter.split()]) <= 1


def test_copies_share_a_fold_and_rows_of_weight_0_never_count():
    train = eqx.filter_jit(sl.Tuned(Neighbours(), {"k": [1, 20]}, folds=3).train)
    noise, rows, key = RNG.normal(size=60), np.tile(np.arange(30), 2), jax.random.key(0)
    copied = train(key, X[rows], noise[rows], np.ones(60))[0]
    assert copied.choice == 1 and copied.errors[0] > 1  # one neighbour would score near 0 on rows that it has seen
    split_up = eqx.filter_jit(sl.Tuned(Neighbours(), {"k": [1]}, folds=3, keep_copies=False).train)
    assert split_up(key, X[rows], noise[rows], np.ones(60))[0].errors[0] < 0.6 * copied.errors[0]
    weights = 1.0 * (np.arange(60) < 30)
    errors = [train(key, X[rows], np.where(weights, noise, junk), weights)[0].errors for junk in (0.0, np.inf)]
    assert_array_equal(*errors)
    assert np.isfinite(errors[0]).all()


def test_weights_train_as_repeated_rows_do():
    train, key = eqx.filter_jit(sl.Tuned(Shrunk(), {"share": [0.0, 1.0, np.inf]}, folds=3).train), jax.random.key(1)
    rows = np.sort(RNG.integers(60, size=60))
    repeated, info = train(key, X[rows], Y[rows] + 3, np.ones(60))
    counts, y = 1.0 * np.bincount(rows, minlength=60), Y + 3
    weighted, _ = train(key, X, y, counts)
    numbers = np.asarray(
        draw_folds(jax.random.split(key)[0], TrainingSet(*map(jnp.asarray, (X, y, counts))), 3, False, True)
    )
    held = [(numbers == fold) & (counts > 0) for fold in range(3)]
    means = [np.average(y, weights=counts * ~part) for part in held]
    errors = [
        [np.average((y - share * mean) ** 2, weights=counts * part) for share in (0, 1)]
        for mean, part in zip(means, held, strict=True)
    ]
    # The folds and their errors are the same. But each copy has weight 1, so among copies the folds count equally.
    assert_allclose(repeated.errors[:2], np.mean(errors, axis=0), rtol=1e-5)
    assert_allclose(weighted.errors[:2], np.average(errors, 0, [counts[part].mean() for part in held]), rtol=1e-5)
    assert np.isnan(repeated.errors[2]) and (repeated.choice, info.status) == (1, 0)
    assert train(key, X[0 * rows], Y[0 * rows], np.ones(60))[1].status == sl.Status.DIVERGED.code


@pytest.mark.slow
def test_nested_cross_validation_chooses_within_each_fold():
    y = np.where(FOLDS == 0, 9.0, 0.0) + Y / 1e3 - np.where(FOLDS == 1, 9.0, 0.0)
    cv = sl.cross_validate(sl.Tuned(Shrunk(), {"share": [0.0, 1.0]}), X, y, folds=FOLDS)
    # Without fold 2 the mean is about 0, so only noise is left to fit; without another it is +-4.5.
    assert_allclose(cv.predictions[:3], [y[FOLDS != 0].mean(), y[FOLDS != 1].mean(), 0], atol=1e-12)


@pytest.mark.slow
def test_tuning_adds_variance():
    source = sl.Simulated(
        lambda x: 0 * x[:, 0], lambda key, n: jax.random.normal(key, (n, 1)), 1.0, 20, np.zeros((1, 1))
    )
    study = sl.bias_variance(sl.Tuned(Shrunk(), {"share": [0.0, 1.0]}, folds=2), source, replicates=4000)
    # The halves' means are (m + d, m - d), with m and d independent N(0, 1/20). The mean wins if m^2 > 3 d^2, so
    # the variance is E[m^2; |angle| < 30 degrees] = (1/3 + sqrt(3) / (2 pi)) / 20.
    assert abs(study.variance - (1 / 3 + np.sqrt(3) / (2 * np.pi)) / 20) < 3 * study.stderr.variance


@pytest.mark.slow
@pytest.mark.parametrize("classify", [False, True])
def test_gradient_of_the_loss_equals_finite_differences_of_scikit_learns(classify, x64):
    def ours(l2):
        model = sl.LogisticRegression(l2=l2, n_classes=2) if classify else sl.LinearRegression(l2=l2)
        return sl.tuning.cv_loss(model, jax.random.key(0), X, CLASSES if classify else Y, folds=FOLDS)

    def theirs(l2):
        logistic = linear_model.LogisticRegression(C=0.5, solver="newton-cholesky", tol=1e-14)
        peer, y, scoring = (
            (logistic, CLASSES, "log_loss") if classify else (linear_model.Ridge(), Y, "mean_squared_error")
        )
        return -model_selection.cross_val_score(peer, X / np.sqrt(l2), y, cv=SPLITTER, scoring=f"neg_{scoring}").mean()

    l2 = np.array([0.5, 2.0, 8.0, 3.0])
    value, gradient = jax.jit(jax.value_and_grad(ours))(l2)
    assert_allclose(value, theirs(l2), rtol=1e-9)
    assert_allclose(gradient, [(theirs(l2 + h) - theirs(l2 - h)) / 2e-4 for h in 1e-4 * np.eye(4)], rtol=1e-5)


@pytest.mark.slow
def test_one_penalty_per_column_beats_any_single_penalty():
    units = np.array([1e3, 1, 1e-3, 1])
    tuned = sl.tuning.tune_penalties(sl.LinearRegression(), X * units, Y, folds=FOLDS)
    l2 = tuned.l2 / units**2

    def error(l2):
        x, scoring = X / np.sqrt(l2), "neg_mean_squared_error"
        return -model_selection.cross_val_score(linear_model.Ridge(), x, Y, cv=SPLITTER, scoring=scoring).mean()

    assert tuned.converged and l2[2:].min() > 10 * l2[:2].max()
    assert_allclose(tuned.error, error(l2), rtol=1e-8)
    assert tuned.error < min(tuned.start_error, *map(error, np.logspace(-2, 2, 9)))
    assert tuned.error < min(error(l2 * 2.0**step) for step in np.r_[np.eye(4), -np.eye(4)]) + 1e-4
    assert_allclose(tuned.fit.coef * units, linear_model.Ridge().fit(X / np.sqrt(l2), Y).coef_ / np.sqrt(l2), rtol=1e-7)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sl.Tuned(sl.LinearRegression()), "something to choose among"),
        (lambda: sl.Tuned(sl.LinearRegression(), {"l2": [-1]}), "l2 must be"),
        (lambda: sl.Tuned(Shrunk(), {"share": [1]}, folds=1), "folds must be"),
        (lambda: sl.Tuned(Shrunk(), {"share": [1]}, loss="log"), "For a regressor, loss"),
        (lambda: sl.fit(sl.Tuned(Shrunk(), {"share": [1]}), X[:4], Y[:4]), "only 4 rows"),
        (lambda: sl.tuning.tune_penalties(Shrunk(), X, Y), "must be a LinearRegression"),
        (lambda: sl.tuning.tune_penalties(sl.LogisticRegression(), X, CLASSES, loss="zero_one"), "For a gradient"),
        (lambda: sl.tuning.cv_loss(Shrunk(), jax.random.key(0), X, Y, folds=FOLDS[1:]), "each of the 60 rows"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_model_that_might_count_padding_is_refused():
    class Careless(sl.Model):
        k: int = 1
        apply = Neighbours.apply

        def train(self, key, x, y, weights):
            return (x, y), None

    with pytest.raises(ValueError, match="heeds_weights = True"):
        sl.fit(sl.Tuned(Careless(), {"k": [3]}), X, Y)
    with pytest.raises(ValueError, match="heeds_weights = True"):
        sl.tuning.cv_loss(Careless(3), jax.random.key(0), X, Y, folds=FOLDS)
    ours = jax.jit(lambda: sl.tuning.cv_loss(Neighbours(3), jax.random.key(0), X, Y, folds=FOLDS))()
    theirs = model_selection.cross_val_predict(neighbors.KNeighborsRegressor(3), X, Y, cv=SPLITTER)
    assert_allclose(ours, np.mean((theirs - Y) ** 2), rtol=1e-5)


@pytest.mark.slow
def test_a_tuned_fit_is_guarded_and_loaded_as_its_choice_is(tmp_path):
    x = np.array([2.0, 5.0, 7.0])[FOLDS, None]
    model = sl.Tuned(sl.NaiveBayes(categorical=0), {"smoothing": [1.0, 2.0]}, folds=2, keep_copies=False)
    (fit := sl.fit(model, x, CLASSES)).save(path := tmp_path / "fit.npz")
    loaded = sl.load(path, model)
    assert_array_equal(loaded.predict_proba(x), fit.predict_proba(x))
    for one in fit, loaded:
        with pytest.raises(ValueError, match=r"holds 1\.0 in row 0, which the training data lack"):
            one.predict([1.0])
    curved = sl.Tuned(sl.LogisticRegression(lambda x: x**2), {"l2": [1.0]}, folds=2)
    with pytest.raises(ValueError, match="linear in the inputs"):
        _ = sl.fit(curved, X[:, :1], CLASSES).hyperplane
