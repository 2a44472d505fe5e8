import itertools

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.special
import scipy.stats
from sklearn.naive_bayes import CategoricalNB

import jaxsl as sl

PARENTS = {"sprinkler": ["cloudy"], "rain": ["cloudy"], "wet": ["sprinkler", "rain"]}
STATES = {"cloudy": [1, 0], "sprinkler": ["on", "off"], "rain": ["yes", "no", "drizzle"], "wet": ["wet", "dry"]}
RNG = np.random.default_rng(0)
TABLES = {
    name: RNG.dirichlet([2] * len(states), [len(STATES[parent]) for parent in PARENTS.get(name, [])])
    for name, states in STATES.items()
}
JOINT = np.einsum("c,cs,cr,srw->csrw", *TABLES.values())
GARDEN = sl.BeliefNetwork(PARENTS, "rain", tables=TABLES, states=STATES)
CASES = GARDEN.sample(20_000, seed=1)
X, Y = CASES.drop(columns="rain"), CASES.rain
STEP = np.array([[0.9, 0.1], [0.2, 0.8]])


def test_published_asia(reference, published):
    rows = pd.read_csv(reference / "asia_cpt.csv").fillna("")
    parents = {name: part.parents.iloc[0].split() for name, part in rows.groupby("node")}
    tables = {name: np.zeros([2] * (len(family) + 1)) for name, family in parents.items()}
    for row in rows.itertuples():
        tables[row.node][tuple(int(state == "no") for state in [*row.parent_states.split(), row.state])] = row.p
    asia = sl.BeliefNetwork(parents, "lung", tables=tables, states=dict.fromkeys(parents, ("yes", "no")))

    def evidence(text):
        return dict(pair.split("=") for pair in text.split(","))

    for title, case in published["asia"].items():
        given, _, names = title.partition(": ")
        if given.startswith("P("):
            found = [asia.probability(evidence(given[2:-1]))]
        elif given.startswith("likelihood"):
            found = [asia.query(name, likelihoods={"smoke": [0.8, 0.1]})[0] for name in names.split()]
        else:
            found = [asia.query(name, {} if given == "prior" else evidence(given))[0] for name in names.split()]
        assert (np.abs(np.subtract(found, case["published"])) <= case["printed_abs_tol"]).all(), title


def test_queries_match_the_full_joint():
    joint = np.einsum("csr,s->rc", JOINT[..., 1], [0.3, 2.0])
    given = {"wet": "dry"}, {"sprinkler": {"off": 2.0, "on": 0.3}}
    np.testing.assert_allclose(GARDEN.query(["rain", "cloudy"], *given), joint / joint.sum())
    assert GARDEN.probability(*given) == pytest.approx(joint.sum())
    assert GARDEN.query("wet", {"wet": "dry"}).tolist() == [0, 1]
    assert GARDEN.probability() == pytest.approx(1)


def test_a_long_chain_is_exact():
    tables = {0: [0.5, 0.5]} | dict.fromkeys(range(1, 200), STEP)
    chain = sl.BeliefNetwork({i: [i - 1] for i in range(1, 200)}, tables=tables)
    for last in 19, 199:
        np.testing.assert_allclose(chain.query(last, {0: 1}), np.linalg.matrix_power(STEP, last)[1])


def test_much_evidence_does_not_underflow():
    leaves = range(1500)
    star = sl.BeliefNetwork(dict.fromkeys(leaves, "hub"), tables={"hub": [0.5, 0.5]} | dict.fromkeys(leaves, STEP))
    evidence = {leaf: int(leaf >= 870) for leaf in leaves}
    joint = np.log(STEP) @ [870, 630] + np.log(0.5)
    np.testing.assert_allclose(star.query("hub", evidence), scipy.special.softmax(joint), rtol=1e-8)
    assert star.log_probability(evidence) == pytest.approx(scipy.special.logsumexp(joint))
    assert star.probability(evidence) == 0


def test_a_query_that_is_too_large_is_refused():
    pairs = {f"{a}+{b}": [a, b] for a, b in itertools.combinations(range(40), 2)}
    tables = dict.fromkeys(range(40), (0.5, 0.5)) | dict.fromkeys(pairs, np.stack([STEP, STEP[::-1]]))
    dense = sl.BeliefNetwork(pairs, tables=tables)
    np.testing.assert_allclose(dense.query("0+1"), STEP.mean(axis=0))
    for arguments in (0, dict.fromkeys(pairs, 1)), (list(range(40)),):
        with pytest.raises(ValueError, match="limit is 16,777,216"):
            dense.query(*arguments)


def test_samples_follow_the_joint():
    counts = CASES.value_counts(list(STATES)).reindex(itertools.product(*STATES.values()), fill_value=0)
    assert scipy.stats.chisquare(counts, JOINT.ravel() * len(CASES)).pvalue > 1e-3


def test_counted_tables_are_smoothed_weighted_frequencies():
    weights = np.arange(len(X)) % 3
    fit = sl.fit(sl.BeliefNetwork(PARENTS, "rain", smoothing=2), X, Y, weights)
    counts = pd.crosstab([CASES.sprinkler, CASES.rain], CASES.wet, weights, aggfunc="sum").to_numpy() + 2
    np.testing.assert_allclose(fit.tables["wet"].reshape(6, 2), counts / counts.sum(axis=1, keepdims=True))
    assert fit.states["rain"] == ("drizzle", "no", "yes")
    np.testing.assert_allclose(fit.predict_proba(X[:5]), [fit.query("rain", row) for row in X[:5].to_dict("records")])
    with pytest.raises(ValueError, match=r"'cloudy'.* 2"):
        fit.predict(X.assign(cloudy=2))


def test_declared_states_keep_their_order_and_classes_are_sorted():
    expected = [GARDEN.query("rain", row)[::-1] for row in X[:20].to_dict("records")]
    np.testing.assert_allclose(sl.fit(GARDEN, X, Y).predict_proba(X[:20]), expected)
    counted = sl.fit(sl.BeliefNetwork(PARENTS, "rain", states=STATES), X, Y)
    rows = JOINT.sum(axis=(0, 3))[..., None] * len(X)
    assert (np.abs(counted.tables["wet"] - TABLES["wet"]) < 4 * np.sqrt(0.25 / rows)).all()


def test_the_pure_layer_matches_categorical_naive_bayes():
    x, y = np.random.default_rng(2).integers(0, 3, (50, 2)), np.arange(50) % 2
    model = sl.BeliefNetwork({1: "y", 0: "y"}, "y", states={0: range(3), 1: range(3), "y": range(2)})
    output = jax.jit(lambda x, y: model.apply(model.train(None, x, y)[0], x))(x, y)
    np.testing.assert_allclose(output, CategoricalNB().fit(x, y).predict_log_proba(x), atol=1e-5)


def test_a_star_is_naive_bayes_in_a_study_even_when_a_class_is_missing():
    y = np.arange(30) % 15 == 0
    models = {"star": sl.BeliefNetwork(dict.fromkeys(X, "y"), "y"), "naive": sl.NaiveBayes(categorical=list(X))}
    study = sl.bias_variance(models, sl.Resampled(X[:30], y), grid={"smoothing": [0, 2]}, replicates=100, loss="brier")
    assert study.counts["missing_class"].min() > 0
    np.testing.assert_array_equal(*study.counts["missing_class"])
    np.testing.assert_allclose(*study.error[:, 0])
    assert study.error[0, 1] != study.error[1, 1]  # the star also smooths the priors


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sl.BeliefNetwork({"a": ["b"], "b": ["c"], "c": ["a"]}, "a"), "cycle"),
        (lambda: sl.BeliefNetwork(PARENTS, "snow"), "'snow' is not a variable"),
        (lambda: sl.BeliefNetwork(PARENTS, tables={"cloudy": [1, 0]}), "lacks"),
        (lambda: sl.BeliefNetwork(PARENTS, tables=TABLES | {"cloudy": [0.5, 0.6]}), "sum to 1"),
        (lambda: sl.BeliefNetwork(PARENTS, tables=TABLES | {"wet": STEP}), r"shape \(2, 3, 2\)"),
        (lambda: sl.BeliefNetwork(PARENTS, "rain").query("rain"), "no tables"),
        (lambda: GARDEN.query("snow"), "no variable"),
        (lambda: GARDEN.query("rain", {"wet": "damp"}), "no state 'damp'"),
        (lambda: GARDEN.query("rain", likelihoods={"wet": [1]}), "one number for each"),
        (lambda: GARDEN.query("rain", {"wet": "dry"}, {"wet": [1, 0]}), "probability 0"),
        (lambda: sl.fit(GARDEN, CASES, Y), "each variable but the target"),
        (lambda: sl.fit(GARDEN, X.assign(wet="damp"), Y), "'damp'"),
        (lambda: sl.fit(GARDEN, X, Y.str.upper()), "y holds"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    "run", [sl.fit, sl.cross_validate, lambda model, x, y: sl.bias_variance(model, sl.Resampled(x, y))]
)
def test_declared_target_states_must_be_the_labels(run):
    for model in GARDEN, sl.Tuned(GARDEN, {"smoothing": [1.0]}):
        with pytest.raises(ValueError, match="The target has the states"):
            run(model, X[:200], Y[:200].str.upper())
