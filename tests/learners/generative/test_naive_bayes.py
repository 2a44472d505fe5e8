import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.naive_bayes import CategoricalNB, GaussianNB

import jaxsl as sl

RNG = np.random.default_rng(0)
Y = RNG.integers(0, 2, 90)
SIZE, COLOUR, DOORS = RNG.normal(Y, 1), RNG.binomial(2, 0.3 + 0.4 * Y), RNG.binomial(1, 0.3 + 0.3 * Y)
FRAME = pd.DataFrame({"colour": np.array(["blue", "green", "red"])[COLOUR], "size": SIZE, "doors": 2 + 3 * DOORS})
MODEL = sl.NaiveBayes(categorical=["doors", "colour"], smoothing=0.5)


@pytest.fixture(scope="module")
def fit():
    return sl.fit(MODEL, FRAME, Y)


def test_mixed_columns_match_scikit_learn(fit):
    codes = np.column_stack([COLOUR, DOORS])
    categorical = CategoricalNB(alpha=0.5).fit(codes, Y)
    gaussian = GaussianNB(var_smoothing=0).fit(SIZE[:, None], Y)
    joint = categorical.predict_joint_log_proba(codes) + gaussian.predict_joint_log_proba(SIZE[:, None])
    np.testing.assert_allclose(fit.discriminants(FRAME), joint - categorical.class_log_prior_)
    expected = np.exp(joint - categorical.class_log_prior_)
    np.testing.assert_allclose(
        fit.predict_proba(FRAME[["size", "doors", "colour"]]), expected / expected.sum(1)[:, None]
    )
    np.testing.assert_allclose(fit.tables["colour"]["red"], np.exp(categorical.feature_log_prob_[0][:, 2]))


def test_a_scaled_noise_column_and_a_constant_one_change_nothing():
    noise = np.random.default_rng(1).normal(size=len(Y))
    tables = np.column_stack([SIZE, noise, 0 * noise]), np.column_stack([SIZE, 1e6 * noise, 0 * noise + 0.1])
    expected = GaussianNB(var_smoothing=0).fit(tables[0][:, :2], Y).predict_proba(tables[0][:, :2])
    for x in tables:
        np.testing.assert_allclose(sl.fit(sl.NaiveBayes(), x, Y).predict_proba(x + np.array([0, 0, 5])), expected)


def test_a_column_that_is_constant_within_classes_decides():
    x = np.column_stack([SIZE, SIZE, 1e-8 * Y])
    np.testing.assert_array_equal(sl.fit(sl.NaiveBayes(), x, Y).predict_proba(x), np.eye(2)[Y])


def test_without_smoothing_zeros_are_exact_and_contradictions_give_no_nan():
    x = [["a", "u"], ["a", "u"], ["a", "u"], ["b", "v"]]
    fit = sl.fit(sl.NaiveBayes(categorical=[0, 1], smoothing=0), x, [0, 0, 0, 1])
    proba = fit.predict_proba([["a", "u"], ["a", "v"]])
    assert proba[0].tolist() == [1, 0]
    np.testing.assert_allclose(proba[1], [0.75, 0.25])


def test_a_category_found_only_in_rows_of_weight_zero_changes_nothing(fit):
    extra = pd.concat([FRAME, pd.DataFrame({"colour": ["cyan"], "size": [0.0], "doors": [3]})])
    other = sl.fit(MODEL, extra, [*Y, 0], [1] * len(Y) + [0])
    np.testing.assert_allclose(other.predict_proba(FRAME), fit.predict_proba(FRAME))


def test_an_unseen_category_is_an_error(fit):
    with pytest.raises(ValueError, match=r"'colour'.*'pink'"):
        fit.predict(FRAME.assign(colour="pink"))
    with pytest.raises(ValueError, match=r"'doors'.* 9"):
        fit.predict(FRAME.assign(doors=9))
    with pytest.raises(ValueError, match=r"test set.* 9"):
        sl.bias_variance(MODEL, sl.Resampled(FRAME, Y, FRAME.assign(doors=9), Y))


def test_the_pure_layer_gives_nan_for_an_unseen_category():
    model = sl.NaiveBayes(categorical=[0], levels=[[0, 1, 2]], n_classes=2)
    output = jax.jit(lambda x: model.apply(model.train(None, x, Y)[0], np.array([1.0, 3.0])))(COLOUR)
    assert np.isnan(output).tolist() == [[False, False], [True, True]]


def test_samples_are_frames_with_the_fitted_frequencies(fit):
    x, y = fit.sample(20_000)
    assert list(x) == list(FRAME)
    for name, category in ("colour", "red"), ("doors", 5):
        hits, chance = x[name][y == 1] == category, fit.tables[name][category][1]
        assert abs(hits.mean() - chance) < 4 * np.sqrt(chance * (1 - chance) / len(hits))


@pytest.mark.slow
def test_a_fit_is_a_source_for_its_own_model(fit):
    source = fit.as_source(n_train=2000, n_test=4000)
    study, bayes = sl.bias_variance(MODEL, source, replicates=20), sl.bayes_error(source, draws=40_000)
    assert abs(study.noise - bayes.value) < 4 * np.hypot(study.test_stderr.noise, bayes.stderr)
    assert 0 < study.error - study.noise < 0.005


@pytest.mark.parametrize(
    ("categorical", "message"),
    [
        (["color"], "names among"),
        ([0, 7], "positions in 0..2"),
        ([0, "colour"], "twice"),
        ([0, "size"], "bins"),
    ],
)
def test_bad_columns(categorical, message):
    with pytest.raises(ValueError, match=message):
        sl.fit(sl.NaiveBayes(categorical=categorical), FRAME, Y)
