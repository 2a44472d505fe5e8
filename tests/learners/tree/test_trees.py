import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import jaxsl as sl
from tests.fast_and_plain import assert_folds_agree, assert_studies_agree

RNG = np.random.default_rng(0)
X, AT = (RNG.integers(2**20, size=(n, 4)) / 2**10 for n in (200, 200))  # exact in scikit-learn's float32
Y, LABELS = np.sin(X[:, 0] / 200) + RNG.normal(size=200), (X[:, 1] / 400 + RNG.random(200)).astype(int)


@pytest.mark.slow
@pytest.mark.parametrize(("depth", "leaf"), [(1, 1), (3, 10), (None, 15)])
def test_splits_are_scikit_learns_also_far_from_0(depth, leaf):
    """Small nodes are left out: in those, columns tie, and scikit-learn picks one at random."""
    expected = DecisionTreeRegressor(max_depth=depth, min_samples_leaf=leaf).fit(X, Y)
    for offset in 0, 1e8:
        fit = sl.fit(sl.Tree(depth, leaf), X + offset, Y + offset)
        assert_allclose(fit.predict(AT + offset) - offset, expected.predict(AT), atol=1e-7 if offset else 1e-13)
        assert fit.leaves == expected.get_n_leaves()


def test_gini_splits_with_weights_are_scikit_learns():
    weights = RNG.uniform(1, 2, 200)
    expected = DecisionTreeClassifier(max_depth=2).fit(X, LABELS, weights).predict_proba(AT)
    assert_allclose(sl.fit(sl.Tree(2, task="classification"), X, LABELS, weights).predict_proba(AT), expected)


def test_an_unpruned_tree_on_one_input_predicts_the_nearest_row():
    assert_allclose(sl.fit(sl.Tree(), X[:, 0], Y).predict(AT[:, 0]), Y[np.abs(AT[:, :1] - X[:, 0]).argmin(axis=1)])


def test_a_tie_goes_to_the_first_column_and_then_the_lowest_threshold():
    x = np.column_stack([np.full(4, 7.0), [3, 2, 1, 0], [0, 1, 2, 3], [3, 2, 1, 0]])
    nodes = sl.fit(sl.Tree(1), x, [0.1, 0.7, 0.7, 0.1]).params
    assert (nodes.column[0], nodes.threshold[0]) == (1, 0.5)


def test_a_split_that_gains_nothing_still_opens_the_way():
    x = [[0, 0], [0, 1], [1, 0], [1, 1]]
    assert sl.fit(sl.Tree(task="classification"), x, list("abba")).predict(x).tolist() == list("abba")


@pytest.mark.slow
def test_a_tree_may_be_as_deep_as_it_has_rows():
    x = np.arange(700)
    fit = sl.fit(sl.Tree(), x, x % 2)
    assert DecisionTreeRegressor().fit(x[:, None], x % 2).get_depth() == 699
    assert (fit.leaves, fit.train_error) == (700, 0)


@pytest.mark.slow
def test_a_huge_target_in_one_node_does_not_blur_another():
    y = np.where(X[:, 0] < 100, 1e15, Y)
    rest = X[:, 0] >= 100
    whole, alone = sl.fit(sl.Tree(4), X, y), sl.fit(sl.Tree(3), X[rest], y[rest])
    assert_allclose(whole.predict(X[rest]), alone.predict(X[rest]))


@pytest.mark.slow
def test_each_node_draws_its_columns_evenly():
    model = sl.Tree(2, max_features=2)
    x = X[:, :1] + np.zeros(4)  # copies tie, so the first of those drawn is taken
    columns = jax.vmap(lambda key: model.train(key, x, X[:, 0])[0].column[:2])(
        jax.random.split(jax.random.key(0), 3000)
    )
    for node in columns.T:
        assert_allclose(np.bincount(node, minlength=4) / 3000, [3 / 6, 2 / 6, 1 / 6, 0], atol=4 * 0.5 / 3000**0.5)
    assert abs(np.corrcoef(columns.T)[0, 1]) < 4 / 3000**0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "source", "grid"),
    [
        (sl.Tree(max_features=2), sl.Resampled(X[:50], Y[:50], weights=RNG.integers(3, size=50)), {}),
        (sl.Tree(task="classification"), sl.Resampled(X[:30].round(-2), np.arange(30) // 14), {}),
        (sl.Tree(min_leaf=2), sl.problems.friedman1(40, 5, n_test=20), {"n_train": [15, 40]}),
    ],
    ids=["weighted bootstrap", "ties and a rare class", "padded"],
)
def test_one_tree_gives_every_depth(model, source, grid):
    assert_studies_agree("tree_depths", model, source, grid | {"max_depth": [0, 2, 5, None]})


@pytest.mark.slow
def test_one_tree_serves_every_depth_of_a_fold():
    assert_folds_agree("tree_depths", sl.Tree(), X, Y, {"max_depth": [1, 3]}, folds=3)


def test_more_features_than_columns_are_refused():
    with pytest.raises(ValueError, match="max_features is 5, but there are only 4"):
        sl.cross_validate(sl.Tree(), X, Y, grid={"max_features": [1, 5]})


def test_a_tree_on_one_row_predicts_its_target():
    assert sl.fit(sl.Tree(), [[1.0, 2.0]], [3.0]).predict([[0.0, 0.0]]).tolist() == [3.0]
