import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import discriminant_analysis, linear_model, model_selection

import jaxsl as sl

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 20))
Y = 3 * X[:, 11] - 2 * X[:, 4] + X[:, 17] + RNG.normal(size=200)
FRAME = pd.DataFrame(X, columns=[f"x{j}" for j in range(20)])
FOLDS = np.arange(200) % 4


def error_of(columns, peer=None, y=Y, scoring="neg_mean_squared_error"):
    peer, splitter = peer or linear_model.Ridge(2.0), model_selection.PredefinedSplit(FOLDS)
    return -model_selection.cross_val_score(peer, X[:, columns], y, cv=splitter, scoring=scoring).mean()


def test_forward_selection_picks_the_useful_features_first(compilations):
    sl.features.forward(sl.LinearRegression(l2=2.0), X, Y, count=1, folds=FOLDS)
    compilations.clear()
    found = sl.features.forward(sl.LinearRegression(l2=2.0), FRAME, Y, count=5, folds=FOLDS)
    assert compilations == []
    assert found.features[:3] == ["x11", "x4", "x17"] and "x17" in str(found)
    assert_allclose(found.error, [error_of(found.columns[:size]) for size in range(1, 6)], rtol=1e-10)
    assert_allclose(found.candidates[1], [np.nan if j == 11 else error_of([11, j]) for j in range(20)], rtol=1e-10)


def test_forward_selection_stops_when_nothing_helps():
    found = sl.features.forward(sl.LinearRegression(l2=2.0), X, Y, folds=FOLDS)
    chosen = found.features
    assert 3 <= len(chosen) < 20 and (np.diff(found.error) < 0).all()
    assert min(error_of([*chosen, j]) for j in range(20) if j not in chosen) > found.error[-1]


@pytest.mark.slow
def test_forward_selection_for_any_model():
    labels = np.where(Y > 0, "up", "down")
    found = sl.features.forward(sl.LDA(), X, labels, count=2, folds=FOLDS, loss="log")
    assert found.features == [11, 4]
    peer = discriminant_analysis.LinearDiscriminantAnalysis(solver="lsqr")
    assert_allclose(found.error[1], error_of([11, 4], peer, labels, "neg_log_loss"), rtol=1e-8)


def test_ranking():
    ranking = sl.features.rank(sl.LinearRegression(l2=2.0), FRAME.assign(x0=0.1), Y, folds=FOLDS)
    varying = ranking.columns != 0
    order = ranking.columns[varying]
    assert ranking.features[:3] == ["x11", "x4", "x17"] and (np.diff(ranking.error) >= 0).all()
    assert_allclose(ranking.error[varying], [error_of([j]) for j in order], rtol=1e-10)
    matrix = np.corrcoef(X[:, order].T, Y)
    assert_allclose(ranking.to_frame()["correlation"][varying], matrix[-1, :-1], rtol=1e-10)
    assert_allclose(ranking.correlations[varying][:, varying], matrix[:-1, :-1], rtol=1e-10)
    assert np.isnan(ranking.correlation[~varying]).all() and f"{matrix[-1, 0]:.3f}" in str(ranking)


def test_outlier_scores():
    x = np.c_[X[:, :2] * [1e200, 1], np.full(200, 0.1)]
    assert_allclose(sl.outliers.scores(x), np.c_[scipy.stats.zscore(X[:, :2], ddof=1), np.zeros(200)], atol=1e-12)
    robust = (Y - np.median(Y)) / scipy.stats.median_abs_deviation(Y, scale="normal")
    assert_allclose(sl.outliers.scores(Y, method="median"), robust, atol=1e-12)
    assert_array_equal(sl.outliers.flag(pd.Series(Y), k=1.5, method="median"), np.abs(robust) > 1.5)


def test_the_median_finds_outliers_that_mask_each_other():
    values = np.r_[np.linspace(-1, 1, 16), 50, 50, 50, 50]
    assert not sl.outliers.flag(values).any()
    assert np.flatnonzero(sl.outliers.flag(values, method="median")).tolist() == [16, 17, 18, 19]
    assert not sl.outliers.flag([0] * 12 + [1] * 8, method="median").any()


def test_residual_outliers():
    x = np.linspace(0, 100, 50)
    fit = sl.fit(sl.LinearRegression(), x, 0.1 + x / 3)
    assert not sl.outliers.flag_residuals(fit, x, 0.1 + x / 3, k=1).any()
    y = 0.1 + x / 3 + np.where(np.arange(50) == 25, 1, np.cos(x) / 10)
    assert np.flatnonzero(sl.outliers.flag_residuals(fit, x, y)).tolist() == [25]
    assert not sl.outliers.flag(y).any()


def test_split_keeps_rows_matched_and_types():
    rows = np.arange(100)
    arrays = rows, rows.tolist(), pd.DataFrame({"a": rows}, index=rows[::-1]), pl.DataFrame({"a": rows})
    parts = sl.train_test_split(*arrays, test_size=0.07, seed=1)
    assert len(parts[1]) == 7 and sorted([*parts[0], *parts[1]]) == rows.tolist()
    for i, part in enumerate(parts):
        assert type(part) is type(arrays[i // 2])
        assert_array_equal(np.ravel(part), parts[i % 2])
    assert_array_equal(sl.train_test_split(rows, test_size=7, seed=1)[1], parts[1])
    assert set(sl.train_test_split(rows, test_size=7, seed=2)[1]) != set(parts[1])


@pytest.mark.parametrize("seed", range(3))
def test_stratified_split(seed):
    labels = np.repeat(["a", "b", "c"], [4, 36, 60])
    test = sl.train_test_split(labels, stratify=labels, seed=seed)[1]
    assert np.unique(test, return_counts=True)[1].tolist() == [1, 9, 15]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sl.train_test_split(X, Y[1:]), r"got \[200, 199\] rows"),
        (lambda: sl.train_test_split(X, test_size=1.0), "test_size"),
        (lambda: sl.train_test_split(X, test_size=0), "test_size"),
        (lambda: sl.train_test_split(X, stratify=Y), "continuous"),
        (lambda: sl.outliers.flag([1, np.nan, 2]), "row 1"),
        (lambda: sl.outliers.flag(Y, k=0), "k must be"),
        (lambda: sl.outliers.flag(Y, method="mode"), "method must be"),
        (lambda: sl.features.forward(sl.LinearRegression(), X, Y, count=21), "count must be"),
        (lambda: sl.features.rank(sl.LinearRegression(), FRAME.assign(x3="a"), Y), "'x3' holds text"),
        (lambda: sl.features.rank(sl.NaiveBayes(categorical=[0]), X > 0, Y > 0), "names particular columns"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
