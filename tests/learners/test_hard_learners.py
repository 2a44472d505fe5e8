"""Ordinary inputs that are hard on the learners: small or large weights, constant columns, and extreme scales."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, stats
from sklearn.ensemble import AdaBoostClassifier, RandomForestRegressor
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import jaxsl as sl
from jaxsl.learners.compose.counts import share_out
from jaxsl.sklearn import Classifier, Regressor
from tests.fast_and_plain import assert_folds_agree, assert_studies_agree, plain

LINE = np.arange(20.0)[:, None]
STEP = (LINE[:, 0] >= 10).astype(float)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


# Small weights


@pytest.mark.slow
@pytest.mark.parametrize("weight", [0.05, 1e-200])
def test_a_tree_splits_rows_of_any_small_weight(weight):
    for model in sl.Tree(), sl.Bagging(sl.Tree(), 3, scheme=None):
        assert sl.fit(model, LINE, STEP, np.full(20, weight)).predict(LINE).tolist() == STEP.tolist()


@pytest.mark.slow
def test_a_tree_with_weights_that_sum_to_1_is_scikit_learns():
    x, y, weights = normal(80, 3).astype(np.float32), normal(80, seed=1), np.exp(normal(80, seed=2))
    expected = DecisionTreeRegressor(max_depth=3).fit(x, y, weights).predict(x)
    assert_allclose(Regressor(sl.Tree(3)).fit(x, y, weights / weights.sum()).predict(x), expected)


def test_a_tree_fits_every_row_though_their_weights_are_far_apart():
    y, weights = normal(20), 10.0 ** np.random.default_rng(0).integers(-250, 1, size=20)
    assert_allclose(sl.fit(sl.Tree(), LINE, y, weights).predict(LINE), y)


@pytest.mark.slow
def test_adaboost_of_stumps_is_scikit_learns():
    stump = Classifier(sl.Tree(1, task="classification"))
    assert AdaBoostClassifier(stump).fit(LINE, STEP).predict(LINE).tolist() == STEP.tolist()
    x = normal(100, 2).astype(np.float32)
    ours, theirs = (
        AdaBoostClassifier(one, n_estimators=10).fit(x, (x**2).sum(axis=1) > 1.4)
        for one in (stump, DecisionTreeClassifier(max_depth=1))
    )
    assert_allclose(ours.estimator_errors_, theirs.estimator_errors_)


@pytest.mark.slow
def test_the_scale_of_the_weights_changes_no_study_of_a_tree():
    x, y, grid = normal(30, 2), normal(30, seed=1), {"max_depth": [1, None]}
    small = np.full(30, 0.05)
    study = assert_studies_agree("tree_depths", sl.Tree(), sl.Resampled(x, y, weights=small), grid)
    assert_allclose(study.error, sl.bias_variance(sl.Tree(), sl.Resampled(x, y), grid=grid, replicates=64).error)
    cv = assert_folds_agree("tree_depths", sl.Tree(), x, y, grid, weights=small)
    assert_allclose(cv.error, sl.cross_validate(sl.Tree(), x, y, grid=grid).error)


@pytest.mark.parametrize(
    ("model", "setting"),
    [
        (sl.Tree(min_leaf=1), "min_leaf"),
        (sl.NearestNeighbors(1), "k"),
        (sl.NearestNeighbors(15), "k"),
        (sl.Bagging(sl.Tree(min_leaf=2)), "min_leaf"),
        (sl.LDA(ddof=1), "ddof"),
        (sl.Pipeline(sl.Standardize(), sl.NearestNeighbors(2)), "k"),
        (sl.Tuned(sl.Tree(), {"min_leaf": [None, 2]}), "min_leaf"),
    ],
)
def test_a_setting_that_counts_weight_refuses_weights_that_are_all_below_1(model, setting):
    weights = np.full(20, 0.5)
    for call in (
        lambda: sl.fit(model, LINE, STEP, weights),
        lambda: sl.cross_validate(model, LINE, STEP, weights=weights),
        lambda: sl.bias_variance(model, sl.Resampled(LINE, STEP, weights=weights)),
        lambda: (Classifier if model.is_classifier else Regressor)(model).fit(LINE, STEP, weights),
    ):
        with pytest.raises(ValueError, match=f"{setting} counts weight.*Rescale"):
            call()


@pytest.mark.slow
def test_a_grid_over_min_leaf_may_hold_no_limit():
    y = normal(20)
    cv = sl.cross_validate(sl.Tree(), LINE, y, grid={"min_leaf": [None, 1, 4]})
    assert cv.train_error[0] == cv.train_error[1] == 0 < cv.train_error[2]
    assert cv.error[0] == cv.error[1]


# Bagging with weights


class Keeps(sl.Model):
    """Its parameters are the total weight that it was given for each value of `y`, of 0 to 5."""

    heeds_weights = True

    def train(self, key, x, y, weights):
        return jnp.zeros(6).at[y.astype(int)].add(weights), None

    def apply(self, params, x):
        return jnp.zeros(len(x))


def member_weights(scheme, weights, members=4000):
    rows = np.arange(6.0)
    return np.asarray(sl.fit(sl.Bagging(Keeps(), members, scheme), rows, rows, weights).params)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["bootstrap", "subsample"])
@pytest.mark.parametrize("model", [sl.Tree(), sl.NearestNeighbors(1)], ids=["tree", "neighbour"])
def test_bagging_heavy_rows_is_bagging_repeated_rows(model, scheme):
    x, y = np.arange(4.0), [0, 10, 0, 10]
    assert_allclose(sl.fit(sl.Bagging(model, scheme=scheme), x, y, np.full(4, 50)).predict(x), y)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weights", "draws"),
    [
        ([1, 0, 2, 3, 1, 5], 12),
        ([0.1, 0, 0.2, 0.3, 0.1, 0.5], 5),
        ([0.3, 0, 2.5, 40, 1, 0.6], 44),
        ([1, 0, 3e15, 2, 1e15, 7e9], 4e15 + 7e9 + 3),
    ],
    ids=["whole", "small", "mixed", "huge"],
)
def test_a_members_weights_are_multinomial_counts_scaled_to_the_total(weights, draws):
    shares, found = np.divide(weights, np.sum(weights)), member_weights("bootstrap", weights)
    assert_allclose(found.sum(axis=1), np.sum(weights), rtol=1e-12)
    counts, variance = found * draws / np.sum(weights), draws * shares * (1 - shares)
    assert_allclose(counts, counts.round(), rtol=1e-12)
    deviations = counts - draws * shares
    assert np.all(np.abs(deviations.mean(axis=0)) <= 4 * np.sqrt(variance / 4000))
    assert np.all(np.abs((deviations**2).mean(axis=0) - variance) <= 4 * (deviations**2).std(axis=0) / 4000**0.5)


@pytest.mark.slow
@pytest.mark.parametrize("with_replacement", [True, False])
@pytest.mark.parametrize(("weights", "draws"), [([1, 0, 2, 3, 1], 3), ([200, 0, 1, 3, 30], 117)])
def test_each_rows_count_has_scipys_distribution(weights, draws, with_replacement, x64):
    def counts(key):
        return share_out(key, jnp.array(draws), jnp.array(weights, float), with_replacement)

    found = np.asarray(jax.jit(jax.vmap(counts))(jax.random.split(jax.random.key(0), 20_000)))
    assert (found.sum(axis=1) == draws).all()
    for own, column, total in zip(weights, found.T, itertools.repeat(sum(weights))):
        law = stats.binom(draws, own / total) if with_replacement else stats.hypergeom(total, own, draws)
        values = np.arange(-1, draws + 1)
        distance = np.abs((column[:, None] <= values).mean(axis=0) - law.cdf(values)).max()
        assert distance < 4 * 0.5 / 20_000**0.5


@pytest.mark.slow
def test_a_subsample_takes_half_of_the_pieces_that_the_weights_make():
    found = member_weights("subsample", [0.2, 0, 2, 3.3, 1, 5]) / [0.2, 1, 1, 1.1, 1, 1]
    pieces = np.array([1, 0, 2, 3, 1, 5])
    assert_allclose(found.sum(axis=1), 6)
    assert np.all(np.abs(found.mean(axis=0) - pieces / 2) <= 4 * found.std(axis=0) / 4000**0.5)


@pytest.mark.slow
def test_weights_of_0_and_1_draw_rows_by_the_members_uniform_numbers(x64):
    key, rows, present = jax.random.key(0), np.arange(6.0), np.array([0, 2, 3, 5])
    train, weights = sl.Bagging(Keeps(), 20).train, 1.0 * np.isin(rows, present)
    found = train(key, rows, rows, weights)[0]
    assert found.tolist() == jax.jit(lambda weights: train(key, rows, rows, weights)[0])(weights).tolist()
    for member in range(20):
        uniform = jax.random.uniform(jax.random.fold_in(jax.random.fold_in(key, member), 2**32 - 1), (4,))
        assert found[member].tolist() == np.bincount(present[np.asarray(4 * uniform, int)], minlength=6).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["bootstrap", "subsample"])
def test_studies_and_folds_bag_heavy_rows_as_repeated_rows(scheme):
    y, weights, model = normal(20), np.arange(50, 70), sl.Bagging(sl.Tree(), scheme=scheme)
    source, grid = sl.Resampled(LINE, y, weights=weights), {"members": [1, 3]}
    study = assert_studies_agree("ensemble_prefixes", model, source, grid)
    assert_allclose(study.error, sl.bias_variance(sl.Tree(), source, replicates=64).error.item())
    cv = assert_folds_agree("ensemble_prefixes", model, LINE, y, grid, weights=weights)
    assert_allclose(cv.error, sl.cross_validate(sl.Tree(), LINE, y, weights=weights).error.item())


@pytest.mark.slow
def test_the_model_of_an_unweighted_fit_can_be_trained_again_with_weights():
    x, y = np.arange(4.0), np.array([0, 10, 0, 10.0])
    model = sl.fit(sl.Bagging(sl.Tree()), x, y).model
    predict = jax.jit(lambda weights: model.apply(model.train(jax.random.key(0), x, y, weights)[0], x))
    assert_allclose(predict(np.full(4, 50.0)), y)


class OwnBagging(sl.Bagging):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("weight", [1, 3])
@pytest.mark.parametrize("ensemble", [sl.Bagging, OwnBagging])
def test_a_subsampled_ensemble_is_saved_and_loaded(ensemble, weight, tmp_path):
    model = ensemble(sl.LinearRegression(basis=lambda x: jnp.sin(x)), 3, "subsample")
    (fit := sl.fit(model, LINE, STEP, np.full(20, weight))).save(tmp_path / "fit.npz")
    assert sl.load(tmp_path / "fit.npz", model=model).predict(LINE).tolist() == fit.predict(LINE).tolist()


def test_a_subsample_of_heavy_rows_needs_a_model_that_ignores_rows_of_weight_0():
    class Mean(sl.Model):
        def train(self, key, x, y, weights):
            return y.mean(), None

        def apply(self, params, x):
            return jnp.full(len(x), params)

    with pytest.raises(ValueError, match="heeds_weights"):
        sl.fit(sl.Bagging(Mean(), scheme="subsample"), LINE, STEP, np.full(20, 3))


# Constant columns


@pytest.mark.slow
def test_a_forest_with_constant_columns_is_as_good_as_scikit_learns():
    x = np.pad(normal(1300, 3), ((0, 0), (0, 27)))
    y = x[:, :3] @ [2, 1.5, 1] + 0.5 * normal(1300, seed=1)

    def error(forest):
        return np.mean((forest.fit(x[:300], y[:300]).predict(x[300:]) - y[300:]) ** 2)

    theirs = [error(RandomForestRegressor(50, max_features="sqrt", random_state=seed)) for seed in range(8)]
    ours = error(Regressor(sl.Bagging(sl.Tree(max_features="sqrt"))))
    assert abs(ours - np.mean(theirs)) < 4 * np.std(theirs, ddof=1)


@pytest.mark.slow
def test_a_node_draws_on_past_columns_that_are_constant_within_it():
    x, y = np.eye(20), normal(20)
    assert_allclose(sl.fit(sl.Tree(max_features=1), x, y).predict(x), y)
    assert_folds_agree("tree_depths", sl.Tree(max_features=1), x, y, {"max_depth": [2, None]})


@pytest.mark.slow
def test_a_node_draws_on_in_random_order_and_not_for_the_best_column():
    """Column 3 varies, but could only split off a leaf that is too small."""
    x = np.zeros((20, 8), np.float32)
    x[:, 0], x[:, 1], x[0, 3], x[:, 7] = STEP, normal(20), 1, normal(20, seed=1)
    model, keys = sl.Tree(1, min_leaf=2, max_features=1), jax.random.split(jax.random.key(0), 3000)
    columns = jax.vmap(lambda key: model.train(key, x, STEP)[0].column[0])(keys)
    assert_allclose(np.bincount(columns) / 3000, np.isin(range(8), [0, 1, 7]) / 3, atol=4 * 0.5 / 3000**0.5)


# One column that explains nearly everything


@pytest.mark.slow
@pytest.mark.parametrize("search", ["all", "forward"])
@pytest.mark.parametrize("large", [1e6, 1e10])
def test_best_subset_finds_a_small_effect_beside_a_large_one(search, large):
    x = normal(50, 4)
    fit = sl.fit(sl.BestSubset(2, search), x, large * x[:, 0] + x[:, 2])
    assert_allclose(fit.coef, [large, 0, 1, 0], rtol=1e-5)


@pytest.mark.slow
def test_best_subsets_are_those_of_a_search_by_hand_with_repeated_and_constant_columns():
    x = normal(30, 7)
    x[:, 1], x[:, 4], x[:, 6] = 3.0, x[:, 3], x[:, 5] + 1e-7 * x[:, 6]
    y = 1e8 * x[:, 3] + 1e7 * (x[:, 6] - x[:, 5]) + x[:, 2] + 0.3 * normal(30, seed=1)

    def error(columns):
        design = np.column_stack([np.ones(30), x[:, columns]])
        return np.mean((y - design @ np.linalg.lstsq(design, y)[0]) ** 2)

    for size in 2, 4:
        least = min(map(error, itertools.combinations(range(7), size)))
        chosen = sl.fit(sl.BestSubset(size), x, y).chosen
        assert error(chosen) == pytest.approx(least, rel=1e-6)
        assert chosen[3] and not chosen[4]


@pytest.mark.slow
def test_studies_and_forward_selection_find_the_small_effect_too():
    problem = sl.problems.linear(30, coef=[1e8, 0, 1], noise_sd=0.1)
    for model in sl.BestSubset(2), plain(sl.BestSubset(2)):
        assert sl.estimator_study(model, problem, replicates=64).selected.tolist() == [1, 0, 1]
    x = normal(50, 3)
    y = 1e6 * x[:, 0] + x[:, 2] + 0.1 * normal(50, seed=1)
    assert assert_folds_agree("subset_sizes", sl.BestSubset(1), x, y, {"size": [1, 2]}).error[1] < 0.02
    assert sl.features.forward(sl.LinearRegression(), x, y).features[:2] == [0, 2]


# Principal components


def accurate_scores(x):
    """By LAPACK's Jacobi SVD, whose accuracy does not depend on the columns' scales."""
    values, left, *_ = linalg.lapack.dgejsv(x - x.mean(axis=0), joba=2)
    return left[:, : len(values)] * values


def scores_both_ways(x, count):
    step, weights = sl.PCA(count), np.ones(len(x))
    for learn in step.learn, jax.jit(step.learn):
        yield np.asarray(step.transform(learn(x, weights), x))


@pytest.mark.parametrize(
    "scales", [[1e8, 1, 1], [1, 1e-8, 1e8, 1, 1e3], [1] * 20 + [1e15] + [1e7] * 19], ids=["3", "5", "40"]
)
def test_pca_keeps_the_components_of_small_columns_beside_large_ones(scales, x64):
    d = len(scales)
    x = normal(100, d) @ (np.eye(d) + 0.3 * normal(d, d, seed=1)) * scales
    expected = accurate_scores(x)
    for found in scores_both_ways(x, d):
        signs = np.sign((found * expected).sum(axis=0))
        assert_allclose(found * signs / expected.std(axis=0), expected / expected.std(axis=0), atol=1e-6)


def test_pca_keeps_a_small_difference_of_large_columns_and_gives_zeros_where_nothing_varies(x64):
    start, length, other = normal(3, 60)
    x = np.column_stack([1e8 * start, np.zeros(60), 1e8 * start + length, other, np.full(60, 7.3), 3 * other + 1e4])
    for found in scores_both_ways(x, 6):
        assert_allclose(found.std(axis=0)[:3], accurate_scores(x).std(axis=0)[:3], rtol=1e-6)
        assert not found[:, 3:].any()


@pytest.mark.slow
def test_all_principal_components_predict_as_the_columns_do():
    x = normal(40, 3) * [1e8, 1, 1]
    y, line = x[:, 1] - x[:, 2] + 0.1 * normal(40, seed=1), sl.LinearRegression()
    for measure in (
        lambda model: sl.fit(model, x, y).predict(x),
        lambda model: sl.cross_validate(model, x, y).error,
        lambda model: sl.bias_variance(model, sl.Resampled(x, y), replicates=64).error,
    ):
        assert_allclose(measure(sl.Pipeline(sl.PCA(3), line)), measure(line), rtol=1e-6)


def test_pca_can_be_differentiated(x64):
    x, direction, step = normal(20, 3), normal(20, 3, seed=1), sl.PCA(2)

    def total(t):
        moved = x + t * direction
        return (step.transform(step.learn(moved, 1 + t * direction[:, 0]), moved) ** 3).sum()

    assert_allclose(jax.jit(jax.grad(total))(0.0), (total(1e-6) - total(-1e-6)) / 2e-6, rtol=1e-6)


# Separated fits


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "problem"),
    [
        (sl.LogisticRegression(), sl.problems.logistic(n_train=15, coef=[3, 0])),
        (sl.LogisticRegression(solver=sl.GradientDescent(0.5, None, 200)), sl.problems.logistic(6, coef=[3, 0])),
    ],
    ids=["Newton", "descent"],
)
def test_a_separated_fit_gives_no_interval(model, problem):
    study = sl.estimator_study(model, problem)
    assert study.counts["separated"] > 200
    assert study.intervals.tolist() == [study.counts["converged"]] * 2
    others = sl.estimator_study(model, problem, exclude=("separated", "missing_class"))
    assert_allclose([study.model_se, study.coverage], [others.model_se, others.coverage])


@pytest.mark.slow
def test_a_separated_fit_has_no_standard_errors():
    for model, y in (sl.LogisticRegression(), [0, 0, 1, 1]), (sl.PoissonRegression(), [0, 0, 2, 4]):
        with pytest.warns(sl.FitWarning, match="separated"):
            fit = sl.fit(model, [0, 0, 1, 1], y)
        assert fit.coef_stderr is None and fit.intercept_stderr is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("learner", "separated", "overlapping"),
    [
        (sl.LogisticRegression, [0, 1, 0, 1, 1, 1], [0, 1, 0, 1, 0, 1]),
        (sl.PoissonRegression, [1, 3, 2, 0, 0, 0], [1, 3, 2, 0, 1, 0]),
    ],
)
def test_a_descent_that_sets_some_rows_apart_has_not_converged(learner, separated, overlapping):
    x, model = [0, 0, 0, 1, 1, 1], learner(solver=sl.GradientDescent(optimizer=optax.lbfgs()))
    with pytest.warns(sl.FitWarning, match="separated"):
        sl.fit(model, x, separated)
    assert sl.fit(model, x, overlapping).status == "converged"


@pytest.mark.slow
def test_snapshots_of_a_descent_are_checked_for_separation_too():
    x, y = np.repeat([0, 1], 8), np.array([0, 1] * 4 + [1] * 8)
    model = sl.LogisticRegression(solver=sl.GradientDescent(1.0, tol=1e-2))
    cv = sl.cross_validate(model, x, y, grid={"max_steps": [1, 1000]}, folds=2)
    assert cv.fitted_by.keys() == {"descent_snapshots"}
    assert cv.counts["separated"].tolist() == [0, 2]


# Optimisers


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "solver",
    [sl.GradientDescent(tol=1e-6, optimizer=optax.rprop), sl.SGD(batch_size=40, tol=1e-6, optimizer=optax.rprop)],
    ids=["GD", "SGD"],
)
def test_rprop_does_not_stop_where_it_skips_an_update(solver, seed):
    x = normal(40, 1, seed=seed)
    y = 2 * x[:, 0] + 1 + normal(40, seed=9)
    fit = sl.fit(sl.LinearRegression(solver=solver), x, y)
    assert fit.status == "converged"
    assert_allclose([*fit.coef, fit.intercept], np.polyfit(x[:, 0], y, 1), atol=1e-4)


def test_an_optimiser_whose_steps_die_away_has_not_converged():
    solver = sl.GradientDescent(optimizer=optax.chain(optax.clip(1e-9), optax.sgd(0.1)), max_steps=100)
    with pytest.warns(sl.FitWarning, match="max_steps"):
        sl.fit(sl.LinearRegression(solver=solver), LINE, STEP)


@pytest.mark.slow
@pytest.mark.parametrize("solver", [sl.GradientDescent, sl.SGD])
@pytest.mark.parametrize(
    ("name", "optimizer"),
    [
        ("lookahead", optax.lookahead(optax.sgd(0.1), 5, 0.5)),
        ("sam", optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01))),
        ("dpsgd", optax.contrib.dpsgd(0.1, 1.0, 0.0, 0)),
        ("sophia", optax.contrib.sophia),
        ("schedule_free", optax.contrib.schedule_free_adamw),
        ("schedule_free", optax.chain(optax.clip(1.0), optax.contrib.schedule_free(optax.sgd(0.1), 0.1))),
    ],
)
def test_an_optimiser_that_needs_more_than_a_gradient_is_refused_by_name(solver, name, optimizer):
    model = sl.LinearRegression(solver=solver(optimizer=optimizer))
    for call in sl.fit, sl.cross_validate, lambda model, x, y: sl.bias_variance(model, sl.Resampled(x, y)):
        with pytest.raises(ValueError, match=f"cannot run optax.*{name}"):
            call(model, LINE, STEP)
