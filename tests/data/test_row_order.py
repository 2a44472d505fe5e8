"""Rows are matched by position, and arguments that were probably meant otherwise do not pass in silence."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import jaxsl as sl
from jaxsl.sklearn import Regressor

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(12, 2)), columns=["a", "b"], index=list("abcdefghijkl"))
Y = (X.a + RNG.normal(size=12)).rename("y")
LABELS, SHARES = (Y > 0).astype(int), pd.Series(RNG.random(12), X.index)
FOLDS = pd.Series(np.arange(12) % 2, X.index)
LINE = sl.LinearRegression()

CALLS = {
    "fit": ("X and weights", lambda: sl.fit(LINE, X, Y, SHARES[::-1])),
    "groups": ("X and groups", lambda: sl.cross_validate(LINE, X, Y, folds=2, groups=FOLDS[::-1])),
    "folds": ("X and folds", lambda: sl.cross_validate(LINE, X, Y, folds=FOLDS[::-1])),
    "training rows": ("y and weights", lambda: sl.Resampled(X.to_numpy(), Y, weights=SHARES[::-1])),
    "test rows": ("X_test and y_test", lambda: sl.Resampled(X[:8], Y[:8], X[8:], Y[8:][::-1])),
    "split": ("argument 1 and argument 2", lambda: sl.train_test_split(X, Y[::-1])),
    "stratify": ("argument 1 and stratify", lambda: sl.train_test_split(X, stratify=LABELS[::-1])),
    "rmse": ("y and predicted", lambda: sl.metrics.rmse(Y, Y[::-1])),
    "confusion": ("y and weights", lambda: sl.metrics.confusion_matrix(LABELS, LABELS, SHARES[::-1])),
    "log loss": ("y and proba", lambda: sl.metrics.log_loss(LABELS, SHARES[::-1])),
    "residuals": ("X and y", lambda: sl.outliers.flag_residuals(sl.fit(LINE, X, Y), X, Y[::-1])),
    "threshold": ("x and y", lambda: sl.decision.best_threshold(X.a, LABELS[::-1])),
    "decompose": ("y_test and weights", lambda: sl.decompose(np.eye(12), Y, weights=SHARES[::-1])),
    "scikit-learn": ("X and y", lambda: Regressor().fit(X, Y[::-1])),
}


@pytest.mark.parametrize(("names", "call"), CALLS.values(), ids=CALLS)
def test_the_same_labels_in_another_order_are_refused(names, call):
    with pytest.raises(ValueError, match=f"{names} have different indexes.*sort_index"):
        call()


def test_a_reversed_target_is_refused_even_beside_the_default_index():
    x = pd.DataFrame({"x": np.arange(10.0)})
    with pytest.raises(ValueError, match="row 0 is labelled 0 in one and 9 in the other"):
        sl.fit(LINE, x, (2 * x.x)[::-1])
    assert_allclose(sl.fit(LINE, x, (2 * x.x)[::-1].sort_index()).coef, [2])


@pytest.mark.parametrize("call", [sl.fit, sl.cross_validate, lambda _, x, y: sl.Resampled(x, y)])
def test_arguments_that_each_lost_another_row_are_refused(call):
    x = pd.DataFrame({"x": np.arange(10.0)})
    with pytest.raises(ValueError, match=r"X and y have different indexes: row 2 .* 3 in one and 2 .*one frame"):
        call(LINE, x.drop(2), (2 * x.x).drop(7))
    with pytest.raises(ValueError, match="different indexes"):
        call(LINE, X, Y.set_axis(pd.MultiIndex.from_product([range(3), range(4)])))


def test_equal_indexes_the_default_index_and_no_index_are_paired_by_position():
    for y in Y, Y.reset_index(drop=True), Y.tolist(), pl.Series(Y.to_numpy()):
        assert sl.metrics.rmse(Y, y) == sl.metrics.rmse(y, Y) == 0
    assert sl.metrics.rmse(Y.set_axis(range(30, 18, -1)), Y.reset_index(drop=True)) == 0


@pytest.mark.parametrize(
    ("x", "y", "test_size"),
    [
        (X.to_numpy(), Y.to_numpy(), 0.25),
        (X.to_numpy(), Y.to_numpy(), 0.5),
        (X.a.tolist(), Y.tolist(), 0.25),
        (X[["a"]].to_numpy(), Y.to_numpy(), 0.5),
        (X[["a"]], Y.to_frame(), 0.5),
        (X.a.rename(None), Y.rename(None), 0.5),
        (pl.Series("a", X.a.to_numpy()), pl.Series("y", Y.to_numpy()), 0.5),
        (X.a.tolist(), ["yes", "no"] * 6, 0.5),
    ],
)
def test_a_split_passed_on_as_it_comes_is_refused_with_the_right_order(x, y, test_size):
    x_train, x_test, y_train, y_test = parts = sl.train_test_split(x, y, test_size=test_size)
    with pytest.raises(ValueError, match=r"Write Resampled\(X_train, y_train, X_test, y_test\)"):
        sl.Resampled(*parts)
    assert sl.Resampled(x_train, y_train, x_test, y_test).size == len(x_train)


def test_a_split_that_only_its_dtypes_betray_is_refused():
    with pytest.raises(ValueError, match=r"Write Resampled\(X_train, y_train.*same dtype"):
        sl.Resampled(*sl.train_test_split(X.a.to_numpy(), LABELS.to_numpy(), test_size=0.5))


def test_equally_long_frames_with_plain_arrays_of_labels_are_in_the_right_order():
    frame, y = pd.DataFrame({"a": np.arange(6.0), "b": np.arange(6.0) ** 2}), np.arange(6.0)
    assert sl.Resampled(frame, y, frame + 1, y + 1).size == 6
