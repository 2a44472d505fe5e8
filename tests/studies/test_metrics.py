import numpy as np
import pandas as pd
import pytest
import sklearn.metrics as peer
from numpy.testing import assert_allclose

import jaxsl as sl

RNG = np.random.default_rng(0)
Y, PREDICTED = RNG.normal(size=(2, 40))
LABELS, CALLED = RNG.choice(["b", "a", "c"], size=(2, 40))
PROBA = RNG.dirichlet(np.ones(3), 40)


@pytest.mark.parametrize("weights", [None, RNG.integers(0, 3, 40) / 2])
@pytest.mark.parametrize(
    ("ours", "theirs", "arguments"),
    [
        ("mean_squared_error", peer.mean_squared_error, (Y, PREDICTED)),
        ("rmse", peer.root_mean_squared_error, (Y[:, None], PREDICTED)),
        ("mean_absolute_error", peer.mean_absolute_error, (pd.Series(Y, index=range(40, 0, -1)), pd.Series(PREDICTED))),
        ("error_rate", peer.zero_one_loss, (LABELS, CALLED.tolist())),
        ("log_loss", peer.log_loss, (LABELS, PROBA)),
        ("log_loss", peer.log_loss, (Y > 0, PROBA[:, 0])),
        ("confusion_matrix", peer.confusion_matrix, (LABELS, CALLED)),
    ],
)
def test_metrics_equal_scikit_learns(ours, theirs, arguments, weights):
    assert_allclose(getattr(sl.metrics, ours)(*arguments, weights), theirs(*arguments, sample_weight=weights))


def test_classes_name_the_columns():
    assert sl.metrics.log_loss(["x"], [[0.75, 0.25]], classes=["y", "x"]) == pytest.approx(np.log(4))
    assert sl.metrics.confusion_matrix([1, 1], [1, -1], classes=[1, 0, -1]).tolist() == [[1, 0, 1], [0] * 3, [0] * 3]


def test_an_impossible_label_costs_infinity_unless_its_weight_is_0():
    assert sl.metrics.log_loss([0, 1], [1.0, 0.5]) == np.inf
    assert sl.metrics.log_loss([0, 1], [1.0, 0.5], [0, 1]) == pytest.approx(np.log(2))


def test_integers_do_not_overflow():
    assert sl.metrics.rmse(np.array([0], np.uint8), np.array([200], np.uint8)) == 200


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("rmse", (Y, Y[1:]), "predicted has 39 rows"),
        ("rmse", ([], []), "at least one row"),
        ("rmse", ([1, 2], [1, np.nan]), "predicted holds nan in row 1"),
        ("rmse", ([1, 2], [1, 2], [1, -1]), "weights must be >= 0"),
        ("error_rate", (["0", "1"], [0, 1]), "both hold numbers"),
        ("error_rate", ([0, 1], [0.2, 0.9]), "not probabilities"),
        ("log_loss", (LABELS, np.log(PROBA)), "sum to 1"),
        ("log_loss", (Y > 0, PROBA), "classes=fit.classes"),
    ],
)
def test_bad_arguments(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(sl.metrics, name)(*arguments)
