"""Ordinary uses of scikit-learn's estimators that are easy to get silently wrong."""

import dataclasses
import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn import ensemble, linear_model, svm
from sklearn.base import BaseEstimator, RegressorMixin, TransformerMixin, clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.cross_decomposition import PLSRegression
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectFromModel, SequentialFeatureSelector
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Lasso, LassoCV, LogisticRegression, Ridge, RidgeCV
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV, KFold, cross_val_predict, cross_val_score
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, StandardScaler
from sklearn.utils import get_tags
from sklearn.utils.estimator_checks import estimator_checks_generator

import jaxsl as sl
from jaxsl.files import storage
from jaxsl.sklearn import Classifier, Regressor

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 3))
Y = X @ [1.0, 0.5, 0.3] + RNG.normal(size=60)
LABELS = np.where(Y > 0, "yes", "no")
FOLDS = KFold(3, shuffle=True, random_state=0)


class Contrary(KNeighborsClassifier):
    """Predicts its least probable class."""

    def predict(self, X):
        return self.classes_[self.predict_proba(X).argmin(axis=1)]


def thresholded(threshold=0.95):
    return FixedThresholdClassifier(LogisticRegression(), threshold=threshold)


HOLDERS = {
    "bare": lambda estimator: estimator,
    "pipeline": lambda estimator: sl.Pipeline(sl.Impute(), estimator),
    "tuned": lambda estimator: sl.Tuned({"only": estimator}, folds=2, loss="brier"),
    "bagging": lambda estimator: sl.Bagging(estimator, 2, scheme=None),
}


@pytest.mark.slow
@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("estimator", [thresholded(), Contrary()], ids=["threshold", "contrary"])
def test_zero_one_loss_uses_predict(estimator, holder):
    model, theirs = HOLDERS[holder](estimator), clone(estimator).fit(X, LABELS)
    assert np.mean(theirs.predict(X) != theirs.classes_[theirs.predict_proba(X).argmax(axis=1)]) > 0.2
    fit = sl.fit(model, X, LABELS)
    assert fit.predict(X).tolist() == theirs.predict(X).tolist()
    assert fit.train_error == pytest.approx(np.mean(theirs.predict(X) != LABELS))
    np.testing.assert_allclose(fit.predict_proba(X), theirs.predict_proba(X))

    votes = cross_val_predict(estimator, X, LABELS, cv=FOLDS)
    proba = cross_val_predict(estimator, X, LABELS, cv=FOLDS, method="predict_proba")
    errors = {"zero_one": votes != LABELS, "brier": 2 * (proba[:, 1] - (LABELS == "yes")) ** 2}
    for loss, by_row in errors.items():
        cv = sl.cross_validate(model, X, LABELS, folds=FOLDS, loss=loss)
        assert cv.error == pytest.approx(by_row.mean())
        assert cv.predictions.tolist() == votes.tolist()
        np.testing.assert_allclose(cv.out_of_fold(), proba)

    source = sl.Resampled(X[:40], LABELS[:40], X[40:], LABELS[40:], "subsample")
    draws = [sl.replay(source, number) for number in range(3)]
    wrong = [clone(estimator).fit(one.x, one.y).predict(X[40:]) != (LABELS[40:] == "yes") for one in draws]
    assert sl.bias_variance(model, source, replicates=3).error == pytest.approx(np.mean(wrong))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")  # of `probability`
def test_an_svc_is_scored_by_its_votes_and_still_gives_its_probabilities(tmp_path):
    rare = Y > 1.2
    models = {"ours": sl.LDA(), "svc": svm.SVC(probability=True, class_weight={True: 8})}
    cv = sl.cross_validate(models, X, rare, folds=FOLDS)
    np.testing.assert_allclose(cv.fold_errors[1], 1 - cross_val_score(models["svc"], X, rare, cv=FOLDS))
    assert 0 < cv.out_of_fold({"model": "svc"}).min() < 0.5
    cv = sl.cross_validate(models["svc"], X, rare, folds=FOLDS)
    cv.save(tmp_path / "cv.npz")
    expected = cross_val_predict(models["svc"], X, rare, cv=FOLDS)
    assert sl.load(tmp_path / "cv.npz").predictions.tolist() == expected.tolist()


@pytest.mark.slow
def test_a_threshold_can_be_tuned_and_bagged_and_is_kept_by_the_adapter():
    assert sl.fit(sl.Tuned(thresholded(), {"threshold": [0.99, 0.5]}), X, LABELS).best == {"threshold": 0.5}
    said_yes = [(sl.fit(sl.Bagging(thresholded(t), 5), X, LABELS).predict(X) == "yes").mean() for t in (0.05, 0.95)]
    assert said_yes[0] > 0.8 > 0.2 > said_yes[1]
    expected = thresholded().fit(X, LABELS).predict(X)
    assert Classifier(sl.Pipeline(sl.Impute(), thresholded())).fit(X, LABELS).predict(X).tolist() == expected.tolist()


@pytest.mark.slow
def test_the_generalization_error_is_that_of_predict():
    """No probability reaches the threshold, so the fit always gives the first class, and errs on the second."""
    problem = sl.problems.fish()
    draw = sl.replay(problem, 0)
    error = sl.fit(thresholded(2.0), draw.x, draw.y).generalization_error(problem).error
    always_first = sl.fit(Always(), draw.x, draw.y).generalization_error(problem).error
    assert error == pytest.approx(always_first)
    with pytest.raises(ValueError, match="predict_proba"):
        sl.fit(svm.SVC(), draw.x, draw.y).generalization_error(problem, "log")


class Always(KNeighborsClassifier):
    def predict_proba(self, X):
        return np.tile([1.0, 0.0], (len(X), 1))

    def predict(self, X):
        return np.full(len(X), self.classes_[0])


@pytest.mark.parametrize(
    ("model", "grid"),
    [
        (svm.SVC(kernel="precomputed"), None),
        (svm.SVC(), {"kernel": ["rbf", "precomputed"]}),
        (sl.Bagging(KNeighborsClassifier(metric="precomputed")), None),
        (sl.Pipeline(sl.Impute(), svm.SVC(kernel="precomputed")), None),
        (make_pipeline(MinMaxScaler(), svm.SVC(kernel="precomputed")), None),
    ],
)
def test_a_pairwise_estimator_is_refused(model, grid):
    kernel = np.abs(X @ X.T)
    with pytest.raises(ValueError, match="pairwise"):
        sl.bias_variance(model, sl.Resampled(kernel, LABELS, scheme="bootstrap"), grid=grid)
    with pytest.raises(ValueError, match="pairwise"):
        sl.cross_validate(model, kernel, LABELS, grid=grid)
    with pytest.raises(ValueError, match="pairwise"):
        sl.fit(model if grid is None else sl.Tuned(model, grid), kernel, LABELS)


COUNTS = np.where(X[:, 0] * X[:, 1] > 0, 6, np.arange(60) % 2)


def on_two_columns(step):
    return make_column_transformer((step, [0, 1]), remainder="passthrough")


class Squash(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        return self

    def transform(self, X):
        return np.tanh(X)


@pytest.mark.slow
@pytest.mark.parametrize(
    "estimator",
    [
        make_pipeline(on_two_columns(StandardScaler()), Ridge(30.0)),
        make_pipeline(SelectFromModel(Lasso(0.6)), Ridge(30.0)),
        make_pipeline(make_union(StandardScaler(), Squash()), Ridge(30.0)),
        make_pipeline(on_two_columns(MinMaxScaler()), Ridge(30.0)),
        ensemble.VotingRegressor([("scaled", make_pipeline(StandardScaler(), Ridge(30.0))), ("raw", Ridge())]),
    ],
    ids=["columns", "selection", "union", "range", "vote"],
)
def test_weights_equal_repeated_rows_in_every_part(estimator):
    def on_repeated(rows):
        return clone(estimator).fit(X[repeated := np.repeat(rows, COUNTS[rows])], Y[repeated])

    np.testing.assert_allclose(sl.fit(estimator, X, Y, COUNTS).predict(X), on_repeated(np.arange(60)).predict(X))
    source = sl.Resampled(X, Y, X, Y, "subsample", weights=COUNTS)
    expected = np.mean([on_repeated(sl.replay(source, number).rows).predict(X) for number in range(3)], axis=0)
    np.testing.assert_allclose(sl.bias_variance(estimator, source, replicates=3).central, expected)


@pytest.mark.parametrize(
    ("estimator", "part"),
    [
        (make_pipeline(PCA(2), Ridge()), "PCA"),
        (make_pipeline(on_two_columns(SimpleImputer()), Ridge()), "SimpleImputer"),
        (make_pipeline(on_two_columns(OneHotEncoder(min_frequency=2)), Ridge()), "OneHotEncoder"),
        (TransformedTargetRegressor(Lasso(), transformer=StandardScaler()), "StandardScaler"),
        (GridSearchCV(Ridge(), {"alpha": [1, 2]}, scoring=lambda fit, X, y: fit.score(X, y)), "scoring"),
        (make_pipeline(on_two_columns(StandardScaler()), ensemble.AdaBoostRegressor()), "every part"),
        (CalibratedClassifierCV(KNeighborsClassifier()), "KNeighborsClassifier"),
    ],
)
def test_a_part_that_weights_cannot_reach_is_refused(estimator, part):
    with pytest.raises(ValueError, match=f"have weights, but .*{part}"):
        sl.cross_validate(estimator, X, Y > 0, weights=COUNTS)


def test_weights_that_only_drop_rows_or_are_equal_need_no_support():
    source = sl.Resampled(X, Y, X, Y, "subsample", weights=COUNTS > 0)
    draws = [sl.replay(source, number) for number in range(2)]
    fits = [KNeighborsRegressor().fit(one.x[one.weights > 0], one.y[one.weights > 0]) for one in draws]
    study = sl.bias_variance(KNeighborsRegressor(), source, replicates=2)
    np.testing.assert_allclose(study.central, np.mean([fit.predict(X) for fit in fits], axis=0))
    estimator = make_pipeline(PCA(2), Ridge(30.0))
    twice = clone(estimator).fit(np.tile(X, (2, 1)), np.tile(Y, 2))
    np.testing.assert_allclose(sl.fit(estimator, X, Y, np.full(60, 2)).predict(X), twice.predict(X))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "name"),
    [
        (GridSearchCV(KNeighborsRegressor(), {"n_neighbors": [1, 3]}, cv=2), "GridSearchCV"),
        (make_pipeline(StandardScaler(), RidgeCV()), "RidgeCV"),
        (sl.Pipeline(sl.Standardize(), LassoCV(cv=2)), "LassoCV"),
        (ensemble.StackingRegressor([("ridge", Ridge())], Ridge(), cv=2), "StackingRegressor"),
        (ensemble.GradientBoostingRegressor(n_estimators=2, n_iter_no_change=1), "GradientBoostingRegressor"),
    ],
)
def test_a_bootstrap_warns_of_an_estimator_that_validates_on_copies(model, name):
    calls = (
        lambda scheme: sl.bias_variance(model, sl.Resampled(X, Y, scheme=scheme), replicates=2),
        lambda scheme: sl.fit(sl.Bagging(model, 2, scheme), X, Y),
        lambda scheme: sl.cross_validate(sl.Bagging(model, 1, scheme), X, Y, folds=2),
    )
    for call in calls:
        with pytest.warns(UserWarning, match=f"{name} will score .*Tuned") as caught:
            call("bootstrap")
        assert [warning.filename for warning in caught] == [__file__]
        call("subsample")  # a warning would be an error


def test_coefficients_reproduce_predict():
    far = X + 10
    for estimator in PLSRegression(2), make_pipeline(MinMaxScaler(), PLSRegression(1)), svm.SVR(kernel="linear"):
        fit = sl.fit(estimator, far, Y)
        columns = fit.estimator[:-1].transform(far) if hasattr(estimator, "steps") else far
        np.testing.assert_allclose(columns @ fit.coef + fit.intercept, clone(estimator).fit(far, Y).predict(far))
    counts = sl.fit(linear_model.PoissonRegressor(), X, np.exp(Y).round())
    np.testing.assert_allclose(np.exp(X @ counts.coef + counts.intercept), counts.predict(X))
    for y in Y > 0, np.digitize(Y, [-1, 1]):
        np.testing.assert_allclose(
            np.atleast_2d(sl.fit(LogisticRegression(), X, y).coef), LogisticRegression().fit(X, y).coef_
        )


class ScalesInside(Ridge):
    def fit(self, X, y):
        return super().fit(X / 10, y)

    def predict(self, X):
        return super().predict(X / 10)


def test_coefficients_that_mean_something_else_are_not_reported():
    by_pairs_of_classes = sl.fit(svm.SVC(kernel="linear", decision_function_shape="ovo"), X, np.digitize(Y, [-1, 1]))
    for fit in by_pairs_of_classes, sl.fit(ScalesInside(), X, Y):
        assert not hasattr(fit, "coef")
        assert not hasattr(fit, "intercept")
    with pytest.raises(ValueError, match="ScalesInside has none"):
        sl.estimator_study(ScalesInside(), sl.problems.linear(20, 2), replicates=2)


SEEN = []


class Recorder(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        SEEN.append(np.asarray(X)[:, 0].tolist())
        self.coef_, self.intercept_ = np.zeros(1), np.mean(y)
        return self

    def predict(self, X):
        return np.full(len(X), self.intercept_)


class Interpolator(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        if (np.diff(X[:, 0]) <= 0).any():
            raise ValueError("x must ascend")
        self.knots_ = X[:, 0], y
        return self

    def predict(self, X):
        return np.interp(X[:, 0], *self.knots_)


@pytest.mark.slow
@pytest.mark.parametrize("holder", ["bare", "pipeline"])
def test_an_estimator_that_needs_ascending_inputs_is_cross_validated(holder):
    x = np.sort(X[:, :1], axis=0)
    cv = sl.cross_validate(HOLDERS[holder](Interpolator()), x, Y, folds=FOLDS)
    expected = cross_val_score(Interpolator(), x, Y, cv=FOLDS, scoring="neg_mean_squared_error")
    np.testing.assert_allclose(cv.fold_errors, -expected)
    np.testing.assert_allclose(cv.fit.predict(x), Y)


@pytest.mark.slow
@pytest.mark.parametrize("source", [sl.Resampled(X[:, 0], Y, scheme="subsample"), sl.problems.linear(9, 1)])
def test_a_study_fits_an_estimator_only_to_its_own_training_sets(source):
    SEEN.clear()
    sl.bias_variance(Recorder(), source, replicates=4, seed=5)
    sl.estimator_study(Recorder(), source, truth=[0], replicates=4, seed=5)
    real = [sl.replay(source, number, seed=5).x[:, 0] for number in range(4)]
    assert all(any(np.allclose(seen, one) for one in real) for seen in SEEN)


STUMP = ensemble.HistGradientBoostingRegressor(max_iter=1, max_depth=1, min_samples_leaf=1)  # it splits by type
TABLE = pd.DataFrame({"load": X[:, 2], "grade": np.array([0, 8, 1])[np.digitize(Y, [-0.5, 0.5])]})


def resumed(model, table, replicates, path):
    return sl.bias_variance(model, sl.Resampled(table, Y, scheme="subsample"), replicates=replicates, checkpoint=path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "before", "after"),
    [
        (STUMP, "int64", "category"),
        (sl.Bagging(Ridge(), 1), "int64", "float64"),
        (Ridge(), pd.CategoricalDtype([0, 1, 8]), pd.CategoricalDtype([8, 1, 0], ordered=True)),
    ],
)
def test_a_checkpoint_of_an_estimator_is_refused_once_a_column_has_another_type(model, before, after, tmp_path):
    for replicates in 2, 3:
        assert resumed(model, TABLE.astype({"grade": before}), replicates, tmp_path / "a.npz").replicates == replicates
    with pytest.raises(ValueError, match=r"another study.*type is grade"):
        resumed(model, TABLE.astype({"grade": after}), 3, tmp_path / "a.npz")


def test_a_checkpoint_without_column_types_is_checked_by_computing_a_replicate_again(tmp_path):
    resumed(STUMP, TABLE, 2, path := tmp_path / "a.npz")
    record = storage.read(path)
    settings = {name: value for name, value in record.settings.items() if name != "column types"}
    storage.write(path, dataclasses.replace(record, settings=settings))
    with pytest.raises(ValueError, match="comes out otherwise"):
        resumed(STUMP, TABLE.astype({"grade": "category"}), 4, path)
    assert resumed(STUMP, TABLE, 4, path).error == pytest.approx(resumed(STUMP, TABLE, 4, None).error)


def test_an_estimator_that_refuses_a_category_is_not_given_its_numbers_instead():
    table = TABLE.astype({"grade": "category"})
    with pytest.raises(ValueError, match="cardinality"):
        sl.fit(clone(STUMP).set_params(max_bins=2), table, Y)


def test_a_selector_lets_missing_values_reach_a_model_that_fills_them():
    holes = np.where(np.arange(180).reshape(60, 3) % 7 == 0, np.nan, X)
    ours = Regressor(sl.Pipeline(sl.Impute(), sl.LinearRegression()))
    theirs = make_pipeline(SimpleImputer(), linear_model.LinearRegression())
    selector = SequentialFeatureSelector(ours, n_features_to_select=1, cv=2).fit(holes, Y)
    scores = [cross_val_score(theirs, holes[:, [j]], Y, cv=2).mean() for j in range(3)]
    assert selector.get_support(indices=True).tolist() == [np.argmax(scores)]


ADAPTERS = {
    "plain": (Regressor(sl.LinearRegression()), set()),
    "scaled": (Regressor(sl.Pipeline(sl.Standardize(), sl.LinearRegression())), set()),
    "filled": (Regressor(sl.Pipeline(sl.Impute(), sl.LinearRegression())), {"missing"}),
    "coded": (Regressor(sl.Bagging(sl.Pipeline(sl.OneHot(), sl.LinearRegression(l2=1.0)), 2)), {"text"}),
    "counts": (Regressor(sl.Pipeline(sl.Impute(), sl.PoissonRegression())), {"missing", "no negative y"}),
    "bayes": (Classifier(sl.NaiveBayes(categorical=[0])), {"text"}),
    "priors": (Classifier(sl.LDA(priors=[0.3, 0.7])), {"two classes"}),
    "ridge": (Regressor(sl.Bagging(Ridge(), 1)), set()),
    "boosting": (Regressor(ensemble.HistGradientBoostingRegressor(max_iter=1)), {"missing"}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ADAPTERS)
def test_the_adapters_tags_say_what_a_fit_accepts(name):
    adapter, expected = ADAPTERS[name]
    x = np.column_stack([np.arange(60) % 2, X])
    y = LABELS if (classifies := isinstance(adapter, Classifier)) else np.exp(Y)

    def fits(x, y):
        try:
            clone(adapter).fit(x, y).predict(x)
        except ValueError:
            return False
        return True

    tags = get_tags(adapter)
    facts = {
        "missing": (tags.input_tags.allow_nan, fits(np.where(x > 2, np.nan, x), y)),
        "text": (tags.input_tags.string, fits([["ab"[int(row[0])], *row[1:]] for row in x], y)),
    }
    if classifies:
        facts["two classes"] = not tags.classifier_tags.multi_class, not fits(x, np.digitize(Y, [-1, 1]))
    else:
        facts["no negative y"] = tags.target_tags.positive_only, not fits(x, Y)
    assert fits(x, y)
    assert facts == {fact: (fact in expected,) * 2 for fact in facts}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["filled", "coded", "priors"])
def test_the_adapters_pass_scikit_learns_checks_of_input(name):
    """The whole of `check_estimator` compiles some forty shapes for each model."""
    wanted = "sparse", "empty", "complex", "1d", "nan_inf", "tags", "y_none", "y_no_nan", "y_2d", "not_supporting"
    every = estimator_checks_generator(ADAPTERS[name][0])
    checks = [(estimator, check) for estimator, check in every if any(w in check.func.__name__ for w in wanted)]
    assert len(checks) > 10
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for estimator, check in checks:
            check(estimator)
