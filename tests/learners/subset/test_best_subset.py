import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression

import jaxsl as sl
from tests.fast_and_plain import assert_folds_agree, assert_studies_agree

RNG = np.random.default_rng(0)
X = RNG.normal(size=(30, 7)) @ RNG.normal(size=(7, 7))
Y, WEIGHTS = X @ RNG.normal(size=7) + 3 * RNG.normal(size=30), RNG.integers(3, size=30)


def best_among(subsets, y):
    def error(columns):
        return WEIGHTS @ ((LinearRegression().fit(X[:, columns], y, WEIGHTS).predict(X[:, columns]) - y) ** 2).reshape(
            30, -1
        ).sum(axis=1)

    return min(map(list, subsets), key=error)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 3, 4, 7])
def test_all_subsets_agree_with_brute_force_also_far_from_0(size):
    columns, coef = best_among(itertools.combinations(range(7), size), Y), np.zeros(7)
    coef[columns] = LinearRegression().fit(X[:, columns], Y, WEIGHTS).coef_
    for offset in 0, 1e8:
        assert_allclose(sl.fit(sl.BestSubset(size), X + offset, Y, WEIGHTS).coef, coef, rtol=1e-5 if offset else 1e-11)


def test_forward_search_adds_the_best_column_each_time():
    chosen = []
    for size in range(1, 6):
        chosen = best_among(([*chosen, j] for j in range(7) if j not in chosen), Y)
        assert np.flatnonzero(sl.fit(sl.BestSubset(size, "forward"), X, Y, WEIGHTS).chosen).tolist() == sorted(chosen)


def test_a_classifier_predicts_the_largest_fitted_indicator():
    labels = np.digitize(Y, np.quantile(Y, [0.3, 0.6]))
    columns = best_among(itertools.combinations(range(7), 2), np.eye(3)[labels])
    expected = LinearRegression().fit(X[:, columns], np.eye(3)[labels], WEIGHTS).predict(X[:, columns]).argmax(axis=1)
    assert np.array_equal(sl.fit(sl.BestSubset(2, task="classification"), X, labels, WEIGHTS).predict(X), expected)


@pytest.mark.slow
@pytest.mark.parametrize("search", ["all", "forward"])
def test_constant_and_repeated_columns_are_passed_over(search):
    x = np.column_stack([np.full(30, 0.1), X[:, 0], X[:, 0], X[:, 1]])
    assert_allclose(sl.fit(sl.BestSubset(2, search), x, 2 * X[:, 0] - X[:, 1]).coef, [0, 2, 0, -1], atol=1e-12)
    assert sl.fit(sl.BestSubset(0, search), x, Y).predict(x[:1]) == pytest.approx([Y.mean()])


@pytest.mark.slow
def test_it_finds_an_exact_pair_among_more_columns_than_rows():
    x = RNG.normal(size=(12, 20))
    assert np.flatnonzero(sl.fit(sl.BestSubset(2), x, x[:, 4] - x[:, 17]).coef).tolist() == [4, 17]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "source"),
    [
        (sl.BestSubset(1), sl.Resampled(X, Y, weights=WEIGHTS + 0.5)),
        (sl.BestSubset(1, "forward"), sl.problems.linear(20, 30, n_test=9)),
        (sl.BestSubset(1, task="classification"), sl.problems.logistic(25, [1, -1, 0, 0.5], n_test=9)),
    ],
)
def test_one_search_gives_every_size(model, source):
    assert_studies_agree("subset_sizes", model, source, {"size": [0, 1, 4]}, share=0.9)


@pytest.mark.slow
def test_one_search_serves_every_size_in_a_fold():
    assert_folds_agree("subset_sizes", sl.BestSubset(1), X, Y, {"size": range(8)})


def test_too_wide_a_search_is_refused_with_the_alternative():
    with pytest.raises(ValueError, match=r"2\^60 subsets.*limit is 22.*forward"):
        sl.bias_variance(sl.BestSubset(3), sl.problems.linear(100, 60))
    with pytest.raises(ValueError, match="size is 8, but there are only 7"):
        sl.cross_validate(sl.BestSubset(1), X, Y, grid={"size": [1, 8]})
