"""Columns of categories, and the other kinds of column and table that users bring."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression
from sklearn.naive_bayes import CategoricalNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import jaxsl as sl

RNG = np.random.default_rng(0)
CODED = sl.Pipeline(sl.OneHot(), sl.LinearRegression())
AGE = RNG.uniform(0, 60, 40)
Y = np.sqrt(AGE) + RNG.normal(size=40)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seen", "unseen", "kind"),
    [(["a", "b"], "c", pd.CategoricalDtype(list("abc"))), ([4, 6], 8, pd.CategoricalDtype([4, 6, 8]))],
)
def test_a_level_that_only_the_type_declares_is_a_new_level(seen, unseen, kind):
    train, test = (pd.DataFrame({"c": values}, dtype=kind) for values in (seen * 3, [seen[0], unseen]))
    y, refused = [1.0, 2.0] * 3, pytest.raises(ValueError, match=r"row 1, which the training data lack.*as missing")
    with refused:
        sl.fit(CODED, train, y).predict(test)
    with refused:
        sl.cross_validate(CODED, train, y, folds=3).fit.predict(test)
    with refused:
        sl.bias_variance(CODED, sl.Resampled(train, y, test, [1, 2]))


@pytest.mark.slow
@pytest.mark.parametrize("between", [(), (sl.Standardize(),)])
def test_a_missing_level_is_the_commonest_whichever_step_comes_first(between):
    table, y = pd.DataFrame({"c": ["a", "b", "b", "b", "c", None]}), [1, 4, 5, 6, 20, 9]
    model = sl.Pipeline(sl.OneHot(), *between, sl.Impute(), sl.LinearRegression())
    assert_allclose(sl.fit(model, table, y).predict(table), [1, 6, 6, 6, 20, 6])


def test_a_missing_level_that_only_an_inner_step_could_fill_is_refused():
    model = sl.Pipeline(sl.OneHot(), sl.Bagging(sl.Pipeline(sl.Impute(), sl.Tree()), 2))
    with pytest.raises(ValueError, match=r"Put Impute\(\) before OneHot"):
        sl.fit(model, pd.DataFrame({"c": ["a", "b", "b", None]}), [1, 2, 3, 4])


@pytest.mark.slow
@pytest.mark.parametrize("bins", [pd.cut(AGE, [0, 5, 20, 60]), pd.qcut(AGE, 4)])
def test_bins_are_categories_as_inputs_labels_and_groups(bins, tmp_path):
    table = pd.DataFrame({"age": bins})
    means = pd.Series(Y).groupby(bins.codes).transform("mean")
    sl.fit(CODED, table, Y).save(tmp_path / "fit.npz")
    assert_allclose(sl.load(tmp_path / "fit.npz").predict(table), means)
    theirs = make_pipeline(make_column_transformer((OneHotEncoder(), ["age"])), LinearRegression())
    assert_allclose(sl.fit(theirs, table, Y).train_error, np.mean((Y - means) ** 2))
    assert sl.fit(sl.Tree(task="classification"), AGE, bins).predict(AGE).tolist() == list(map(str, bins))
    assert sl.cross_validate(sl.Tree(), AGE, Y, folds="loo", groups=bins).folds == len(bins.categories)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_decimals_are_numbers(frame):
    prices = [Decimal("0.10"), Decimal("2.50"), None, Decimal("4.00")]
    fit = sl.fit(sl.Pipeline(sl.Impute(), sl.LinearRegression()), frame({"price": prices}), [0.2, 5, 4.4, 8])
    assert_allclose(fit.coef, [2])
    assert_allclose(sl.fit(sl.LinearRegression(), [1, 25], prices[:2], prices[:2]).coef, [0.1])


@pytest.mark.slow
def test_an_arrow_table_gives_what_its_frame_gives():
    frame = pd.DataFrame({"age": AGE, "town": np.resize(["Lyon", "Oslo", "Köln"], 40)})
    table, y = pa.Table.from_pandas(frame), pa.chunked_array([Y])
    expected = LinearRegression().fit(coded := pd.get_dummies(frame), Y).predict(coded)
    assert_allclose(sl.fit(CODED, table, y).predict(table.select(["town", "age"])), expected)

    def error(x, y):
        x_train, x_test, y_train, y_test = sl.train_test_split(x, y)
        return sl.bias_variance(CODED, sl.Resampled(x_train, y_train, x_test, y_test), replicates=8).error

    assert error(table, y) == error(frame, Y)


@pytest.mark.parametrize("values", [np.array(["common", "rare"]), np.array([False, True])])
def test_naive_bayes_counts_text_and_booleans_unasked(values):
    codes, labels = 1 * (np.arange(40) % 13 == 0), 1 * (Y > 5)
    table = pd.DataFrame({"c": values[codes]})
    expected = CategoricalNB().fit(codes[:, None], labels).predict_proba(codes[:, None])
    assert_allclose(sl.fit(sl.NaiveBayes(), table, labels).predict_proba(table), expected)
