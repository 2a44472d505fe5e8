"""What every result shares: standard errors by name, and one table, dict and frame that agree."""

import copy
import json
import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxsl as sl

LINE = sl.Simulated(lambda x: x[:, 0], inputs=[0.0, 1.0, 2.0, 3.0], noise_sd=1.0)
VOTES = np.random.default_rng(0).integers(0, 2, (2, 64, 5))
STUDIES = {
    "study": lambda: sl.decompose({"a": VOTES[0], "b": VOTES[1]}, VOTES[0, 0]),
    "exact": lambda: sl.exact_bias_variance(sl.LinearRegression(), LINE),
    "estimator": lambda: sl.estimator_study(
        sl.LinearRegression(), sl.problems.linear(n_train=8, n_features=2, n_test=4), replicates=64
    ),
    "split": lambda: sl.variance_sources(sl.LinearRegression(), LINE, replicates=64),
    "simulation": lambda: sl.simulate(
        lambda key, x, y, weights: {"mean": y.mean(), "first": y[0]}, LINE, replicates=64
    ),
}


@pytest.fixture(scope="module")
def simulation():
    def statistic(key, x, y, weights):
        return {"level": y.mean(), "values": y[:2]}

    return sl.simulate(statistic, LINE, replicates=64, keep=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", STUDIES)
def test_each_term_has_its_standard_error_by_name(kind):
    result = STUDIES[kind]()
    frame, written = result.to_frame(long=True), json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert frame.term.nunique() > 1
    for term, rows in frame.groupby("term"):
        assert_array_equal(np.ravel(getattr(result.stderr, term)), rows.stderr)
        assert_array_equal(np.ravel(written["stderr"][term]), rows.stderr)
    assert list(result.table().notes[len(result.table().notes) - len(result.notes) :]) == result.notes


def test_details_are_read_by_name_too():
    study = sl.decompose({"a": VOTES[0], "b": VOTES[1]}, VOTES[0, 0], loss="zero_one")
    for result in study, study.compare("a", "b"):
        assert result.details.disagreement is result.details["disagreement"]
        assert result.details_stderr.disagreement is result.details_stderr["disagreement"]


def test_terms_by_name_are_still_a_dict(simulation):
    stderr = simulation.stderr
    assert isinstance(stderr, dict) and stderr.level is stderr["level"] and "level" in dir(stderr)
    assert stderr["values"].shape == (2,) and len(stderr.values()) == 2
    assert simulation.values.level.shape == (64,)
    for other in copy.deepcopy(stderr), pickle.loads(pickle.dumps(stderr)):
        assert other.level == stderr.level
    ratios = jax.tree.map(np.divide, simulation.mean, stderr)
    assert ratios.level == simulation.mean.level / stderr.level


def test_an_unknown_term_is_an_error_that_lists_the_terms(simulation):
    with pytest.raises(AttributeError, match=r"no term 'slope'.*'level', 'values'"):
        _ = simulation.stderr.slope
    with pytest.raises(KeyError):
        simulation.stderr["slope"]
