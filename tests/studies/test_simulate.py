import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

import jaxsl as sl

NOISE = sl.Simulated(lambda x: 0 * x[:, 0] + 3, lambda key, n: jax.random.uniform(key, (n, 1)), 2.0, n_train=5)


def moments(key, x, y, weights):
    return {"mean": y.mean(), "variances": jnp.stack([y.var(), y.var(ddof=1)]), "own": jax.random.normal(key)}


@pytest.fixture(scope="module")
def kept():
    return sl.simulate(moments, NOISE, replicates=5000, keep=True)


def test_sample_moments_have_their_known_means(kept):
    for name, expected in {"mean": 3, "variances": [3.2, 4], "own": 0}.items():
        assert (np.abs(kept.mean[name] - expected) < 4 * kept.stderr[name]).all()
    assert abs(kept.variance["mean"] / 0.8 - 1) < 4 * np.sqrt(2 / 5000)


def test_the_summaries_are_those_of_the_kept_values(kept):
    for name, values in kept.values.items():
        assert len(np.unique(values, axis=0)) == 5000
        assert_allclose(kept.mean[name], values.mean(axis=0))
        assert_allclose(kept.variance[name], values.var(axis=0, ddof=1))
        assert_allclose(kept.stderr[name], values.std(axis=0, ddof=1) / np.sqrt(5000))


def test_the_statistics_key_is_independent_of_the_data(kept):
    assert abs(np.corrcoef(kept.values["own"], kept.values["mean"])[0, 1]) < 4 / np.sqrt(5000)


def test_a_replicate_depends_only_on_the_seed_and_its_number(kept):
    few = sl.simulate(moments, NOISE, replicates=70, keep=True, chunk_size=3)
    assert_allclose(few.values["variances"], kept.values["variances"][:70], rtol=1e-12)


def test_the_table_frame_and_json_list_every_number(kept):
    frame = kept.to_frame().set_index("statistic")
    assert sorted(frame.index) == ["mean", "own", "variances[0]", "variances[1]"]
    assert frame.loc["variances[1]", "mean"] == kept.mean["variances"][1]
    assert "variances[1]" in str(kept)
    assert json.loads(json.dumps(kept.to_dict(), allow_nan=False))["mean"]["own"] == kept.mean["own"]


def test_a_grid_reaches_the_statistic_and_the_source_and_is_paired():
    def shrunk(key, x, y, weights, factor, first):
        return {"value": factor * (y[:first].mean() - 3)}

    grid = {"factor": [1, 0.5], "noise_sd": [1.0, 3.0], "first": [5, 1]}
    result = sl.simulate(shrunk, NOISE, grid=grid, replicates=2000, keep=True)
    values, expected = result.values["value"], np.outer([1, 0.25], [1, 9])[:, :, None] / [5, 1]
    assert values.shape == (2, 2, 2, 2000)
    assert_allclose(values[1, 1], 1.5 * values[0, 0], atol=1e-13)
    assert np.abs(result.variance["value"] / expected - 1).max() < 4 * np.sqrt(2 / 2000)


def test_nan_leaves_a_replicate_out_and_infinity_does_not():
    def gappy(key, x, y, weights):
        return {"y": y[0], "gaps": jnp.where(y[0] > 3, y[0], jnp.nan), "wild": jnp.where(y[0] > 6, jnp.inf, 0)}

    result = sl.simulate(gappy, NOISE, replicates=200, keep=True)
    large = result.values["y"][result.values["y"] > 3]
    assert_array_equal([result.used["gaps"], result.used["wild"]], [len(large), 200])
    assert_allclose(result.mean["gaps"], large.mean())
    assert_allclose(result.stderr["gaps"], scipy.stats.sem(large))
    assert result.mean["wild"] == np.inf
    assert "left out" in str(result)


def test_float32_reaches_the_statistic_and_nothing_is_kept_unasked():
    result = sl.simulate(lambda key, x, y, weights: {"bytes": y.itemsize}, NOISE, replicates=2, dtype="float32")
    assert (result.mean["bytes"], result.values) == (4, None)


@pytest.mark.parametrize(
    ("statistic", "grid", "message"),
    [
        (lambda key, x, y, weights: y.mean(), None, "dict of arrays"),
        (lambda key, x, y, weights: {"m": np.sin(y)}, None, "jax.numpy"),
        (lambda key, x, y, weights, k: {"m": y[:k]}, {"k": [1, 2]}, "shape"),
        (moments, {"factor": [1.0]}, "'factor'"),
        ("mean", None, "statistic must be a function"),
    ],
)
def test_bad_statistics_are_refused(statistic, grid, message):
    with pytest.raises(ValueError, match=message):
        sl.simulate(statistic, NOISE, grid=grid)


def test_rtol_waits_for_an_entry_that_has_never_varied():
    def event(key, x, y, weights, chance, used):
        return {"seen": 0.1 + (jax.random.uniform(key) < chance)}

    result = sl.simulate(event, NOISE, grid={"chance": [0.0, 0.5], "used": [np.inf]}, replicates=10**6, rtol=0.5)
    assert result.replicates == 65_536
    assert result.to_frame()[["grid.used", "used"]].to_numpy().tolist() == [[np.inf, 65_536]] * 2
    assert sl.simulate(event, NOISE, grid={"chance": [0.4, 0.5], "used": [1.0]}, replicates=10**6, rtol=0.5).used[
        "seen"
    ].tolist() == [[256], [256]]
