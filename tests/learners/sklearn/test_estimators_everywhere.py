"""scikit-learn's estimators in fits, cross-validation and tuning."""

import numpy as np
import pytest
from sklearn import linear_model, model_selection, pipeline, preprocessing, svm, tree

import jaxsl as sl
from tests.mixed_tables import mixed_table, prepared

FOLDS = model_selection.KFold(4, shuffle=True, random_state=0)


@pytest.mark.slow
def test_an_estimator_gets_the_frame_and_the_same_folds_as_our_models():
    X, y = mixed_table()
    models = {
        "theirs": prepared(linear_model.Ridge(2.0)),
        "ours": sl.Pipeline(sl.Impute(), sl.OneHot(), sl.Standardize(), sl.LinearRegression(l2=2.0)),
    }
    cv = sl.cross_validate(models, X, y, folds=4, repeats=2)
    np.testing.assert_allclose(*cv.fold_errors, rtol=1e-9)
    np.testing.assert_allclose(*cv.train_error, rtol=1e-9)
    np.testing.assert_allclose(cv.out_of_fold({"model": "theirs"}), cv.out_of_fold({"model": "ours"}), rtol=1e-9)
    study = sl.bias_variance(models, sl.Resampled(X, y), replicates=8)
    np.testing.assert_allclose(*study.variance, rtol=1e-8)


def test_an_estimator_that_needs_an_array_raises_its_own_error_with_the_remedy():
    X, y = mixed_table()
    X = X.select_dtypes("number").fillna(0)
    model = pipeline.make_pipeline(preprocessing.FunctionTransformer(lambda X: X[:, :1]), linear_model.Ridge())
    with pytest.raises(Exception, match=r"(?s)slice.*pass X\.to_numpy\(\)"):
        sl.fit(model, X, y)
    assert sl.fit(model, X.to_numpy(), y).coef.shape == (1,)


@pytest.mark.slow
def test_a_grid_over_an_estimators_parameter_is_grid_search():
    X, y = mixed_table()
    grid, estimator = {"ridge__alpha": [0.1, 300.0]}, prepared(linear_model.Ridge())
    search = model_selection.GridSearchCV(estimator, grid, cv=FOLDS, scoring="neg_mean_absolute_error").fit(X, y)
    cv = sl.cross_validate(estimator, X, y, grid=grid, folds=FOLDS, loss="absolute")
    np.testing.assert_allclose(cv.error, -search.cv_results_["mean_test_score"], rtol=1e-10)
    np.testing.assert_allclose(cv.fit.predict(X[X.columns[::-1]]), search.predict(X), rtol=1e-10)
    assert cv.fit.estimator[-1].alpha == 0.1


def test_a_fit_gives_the_estimators_labels_and_probabilities(tmp_path):
    X, y = mixed_table()
    labels = np.where(y > 12, "high", "low")
    estimator = prepared(linear_model.LogisticRegression(class_weight={"high": 3, "low": 1}))
    fit, expected = sl.fit(estimator, X, labels), estimator.fit(X, labels)
    np.testing.assert_allclose(fit.predict_proba(X), expected.predict_proba(X), rtol=1e-10)
    assert fit.predict(X).tolist() == expected.predict(X).tolist()
    assert fit.train_error == pytest.approx(1 - expected.score(X, labels))
    assert "LogisticRegression" in fit.estimator.__repr__()
    assert "no standard errors" in str(fit.summary())
    with pytest.raises(ValueError, match="joblib"):
        fit.save(tmp_path / "fit.npz")


def test_an_estimator_without_probabilities_is_ranked_by_its_scores():
    X, y = mixed_table()
    estimator = prepared(svm.SVC())
    cv = sl.cross_validate(estimator, X, y > 12, folds=FOLDS, loss="auc")
    expected = model_selection.cross_val_score(estimator, X, y > 12, cv=FOLDS, scoring="roc_auc")
    np.testing.assert_allclose(cv.fold_errors, 1 - expected, atol=1e-12)
    with pytest.raises(ValueError, match="no probabilities"):
        cv.fit.predict_proba(X)
    with pytest.raises(ValueError, match="predict_proba"):
        sl.cross_validate(estimator, X, y > 12, loss="log")


@pytest.mark.slow
def test_tuning_an_estimator_is_tuning_the_same_model_of_ours():
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(40, 8)), rng.integers(0, 3, 40)
    y, penalties = x[:, 0] + rng.normal(size=40), [0.01, 8.0, 1e4]
    theirs = sl.Tuned(linear_model.Ridge(), {"alpha": penalties}, folds=3)
    ours = sl.Tuned(sl.LinearRegression(), {"l2": penalties}, folds=3)
    a, b = (sl.fit(model, x, y, weights) for model in (theirs, ours))
    np.testing.assert_allclose(a.cv_errors, b.cv_errors, rtol=1e-9)
    np.testing.assert_allclose(a.predict(x), b.predict(x), rtol=1e-9)
    assert a.best["alpha"] == b.best["l2"]
    models = {"theirs": theirs, "ours": ours}
    np.testing.assert_allclose(*sl.cross_validate(models, x, y, folds=3).fold_errors, rtol=1e-9)
    np.testing.assert_allclose(*sl.bias_variance(models, sl.Resampled(x, y), replicates=8).variance, rtol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize(("slope", "winner"), [(5.0, "line"), (0.0, "tree")])
def test_tuned_chooses_between_an_estimator_and_our_model(slope, winner):
    x = np.linspace(-1, 1, 60)
    y = slope * x + (slope == 0) * (np.abs(x) < 0.5)
    fit = sl.fit(sl.Tuned({"tree": tree.DecisionTreeRegressor(), "line": sl.LinearRegression()}), x, y)
    assert fit.best == {"model": winner}
    np.testing.assert_allclose(fit.predict(x), y, atol=1e-12)


def test_whole_numbers_in_training_do_not_round_the_rows_to_predict():
    X, y = mixed_table(missing=False)
    fit = sl.fit(sl.Bagging(linear_model.LinearRegression(), 2, None), X[["age"]], y)
    assert fit.predict([[2.5]]) == pytest.approx(np.polyval(np.polyfit(X.age, y, 1), [2.5]))


@pytest.mark.slow
def test_an_ensemble_of_estimators_without_probabilities_gives_none():
    X, y = mixed_table(missing=False)
    fit = sl.fit(sl.Bagging(linear_model.RidgeClassifier(), 2), X[["load"]], y > np.median(y))
    with pytest.raises(ValueError, match="no probabilities"):
        fit.predict_proba(X)


@pytest.mark.slow
@pytest.mark.parametrize("steps", [(), (sl.Standardize(),)])
def test_an_ensemble_of_estimators_has_its_diversity(steps):
    members = {"theirs": linear_model.Ridge(1.0), "ours": sl.LinearRegression(l2=1.0)}
    models = {name: sl.Bagging(member, 3) for name, member in members.items()}
    models = {name: sl.Pipeline(*steps, model) if steps else model for name, model in models.items()}
    study = sl.bias_variance(models, sl.problems.linear(20, 2, n_test=10), grid={"members": [2, 3]}, replicates=4)
    np.testing.assert_allclose(*study.details["diversity"], rtol=1e-8, equal_nan=False)
