import numpy as np
import pytest
import statsmodels.api as sm
from sklearn import linear_model

import jaxsl as sl
from jaxsl.base.fitter import FAST_PATHS

COEF = np.array([1.0, 0.0, -0.3])
PROBLEM = sl.problems.linear(n_train=12, coef=COEF, correlation=0.5)
MEASURES = "bias", "variance", "mse", "model_se", "coverage", "selected"


def by_loop(source, fit, truth, replicates, level=0.95):
    """The measures and standard errors of Morris, White and Crowther's table 6."""
    fits = [fit(data.y, sm.add_constant(data.x)) for data in (sl.replay(source, i) for i in range(replicates))]
    coef, se = np.array([f.params[1:] for f in fits]), np.array([f.bse[1:] for f in fits])
    ends = np.array([f.conf_int(1 - level)[1:] for f in fits])
    coverage, squares = ((ends[..., 0] <= truth) & (truth <= ends[..., 1])).mean(axis=0), (coef - truth) ** 2
    model_se = np.sqrt((se**2).mean(axis=0))
    return {
        "bias": (coef.mean(axis=0) - truth, coef.std(axis=0, ddof=1) / replicates**0.5),
        "variance": (coef.var(axis=0, ddof=1), None),
        "mse": (squares.mean(axis=0), squares.std(axis=0, ddof=1) / replicates**0.5),
        "model_se": (model_se, np.sqrt((se**2).var(axis=0, ddof=1) / (4 * replicates * model_se**2))),
        "coverage": (coverage, np.sqrt(coverage * (1 - coverage) / replicates)),
    }


class PlainRegression(sl.LinearRegression):
    pass


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "source", "theirs", "fitter"),
    [
        (sl.LinearRegression(), PROBLEM, sm.OLS, "normal_equations"),
        (PlainRegression(), PROBLEM, sm.OLS, "plain"),
        (sl.LogisticRegression(), sl.problems.logistic(150, COEF), sm.Logit, "plain"),
        (sl.PoissonRegression(), sl.problems.poisson(40, COEF), sm.Poisson, "plain"),
    ],
)
def test_every_measure_is_that_of_a_statsmodels_loop(model, source, theirs, fitter):
    study = sl.estimator_study(model, source, replicates=70, level=0.8)
    assert study.fitted_by == {fitter: 70}
    for name, (value, stderr) in by_loop(source, lambda y, x: theirs(y, x).fit(disp=0), COEF, 70, 0.8).items():
        np.testing.assert_allclose(getattr(study, name), value, rtol=1e-6, err_msg=name)
        if stderr is not None:
            np.testing.assert_allclose(getattr(study.stderr, name), stderr, rtol=1e-6, err_msg=name)


@pytest.mark.slow
def test_least_squares_has_its_exact_coverage_and_variance_at_every_size():
    sizes, replicates = np.array([14, 40]), 40_000
    study = sl.estimator_study(sl.LinearRegression(), PROBLEM, grid={"n_train": sizes}, replicates=replicates)
    precision = np.diag(np.linalg.inv(0.5 ** np.abs(np.subtract.outer(range(3), range(3)))))
    variance = precision[None] / (sizes[:, None] - 3 - 2)  # the mean of an inverse Wishart
    for name, exact in {"bias": 0, "coverage": 0.95, "variance": variance, "model_se": variance**0.5}.items():
        assert (np.abs(getattr(study, name) - exact) < 4 * getattr(study.stderr, name)).all(), name
    # With a bias of 0, the variance and the mse are nearly the same estimate.
    np.testing.assert_allclose(study.stderr.variance, study.stderr.mse, rtol=0.35)
    assert not study.unreliable.any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "grid"),
    [
        (sl.LinearRegression(), {"l2": [0.0, 3.0]}),
        (sl.LinearRegression(standardize=True), {"l2": [0.5, 3.0]}),
        (sl.LinearRegression(intercept=False), {"l2": [0.0, 3.0]}),
        (sl.LinearRegression(), {"l1": [0.5, 6.0]}),
        (sl.BestSubset(1), {"size": [1, 2]}),
    ],
)
def test_fast_paths_give_the_plain_answer(model, grid, monkeypatch):
    fast = sl.estimator_study(model, PROBLEM, grid=grid, replicates=100)
    monkeypatch.delitem(FAST_PATHS, type(model))
    plain = sl.estimator_study(model, PROBLEM, grid=grid, replicates=100)
    assert "plain" not in fast.fitted_by
    assert list(plain.fitted_by) == ["plain"]
    for name in MEASURES:
        np.testing.assert_allclose(getattr(fast, name), getattr(plain, name), rtol=1e-7, atol=1e-10, err_msg=name)


@pytest.mark.slow
def test_after_selection_a_null_coefficients_naive_interval_undercovers():
    # With no signal, the best of two columns is chosen half of the time, and has the larger of two t statistics.
    study = sl.estimator_study(sl.BestSubset(1), sl.problems.linear(400, coef=[0, 0]), replicates=8000)
    assert (np.abs(study.selected - 0.5) < 4 * study.stderr.selected).all()
    assert (np.abs(study.coverage - 0.95**2) < 4 * study.stderr.coverage).all()
    assert "naive" in str(study)


def test_a_penalised_model_has_no_coverage_and_the_table_says_why():
    models = {"ours": sl.LinearRegression(l2=3.0), "theirs": linear_model.Ridge(3.0)}
    study = sl.estimator_study(models, PROBLEM, replicates=10)
    np.testing.assert_allclose(*study.bias, rtol=1e-9)
    assert np.isnan([study.coverage, study.model_se, study.stderr.coverage]).all()
    assert "a penalty biases" in " ".join(study.notes)


@pytest.mark.slow
def test_narrower_cells_are_nan_past_their_width():
    model = sl.Pipeline(sl.Columns(1), sl.LinearRegression())
    study = sl.estimator_study(model, PROBLEM, grid={"count": [1, 3]}, replicates=4000)
    assert np.isnan(study.bias).tolist() == [[False, True, True], [False] * 3]
    assert abs(study.bias[0, 0] + 0.3 * 0.25) < 4 * study.stderr.bias[0, 0]  # the omitted variable's
    wider = sl.estimator_study(sl.LinearRegression(), sl.problems.linear(), grid={"n_features": [1, 4]}, replicates=9)
    np.testing.assert_allclose(wider.truth, [[1, np.nan, np.nan, np.nan], [0.5] * 4])
    assert len(wider.table().columns["bias"]) == 5


@pytest.mark.slow
def test_a_grid_over_degree_may_start_at_0():
    line = sl.Simulated(lambda x: 2 * x[:, 0], np.linspace(-1, 1, 9), 0.0)
    study = sl.estimator_study(
        sl.LinearRegression(sl.Polynomial(1)), line, grid={"degree": range(3)}, truth=[1.5, 0], replicates=4
    )
    np.testing.assert_allclose(study.bias, [[np.nan, np.nan], [0.5, np.nan], [0.5, 0]], atol=1e-12)
    assert study.used.tolist() == [4, 4, 4]


@pytest.mark.slow
def test_a_tuned_models_coefficients_are_its_choices():
    tuned = sl.Tuned(sl.LinearRegression(), {"l2": [0.1, 5.0]}, folds=3)
    study = sl.estimator_study(tuned, PROBLEM, replicates=4)
    coef = [sl.replay(PROBLEM, i, tuned).fit.coef for i in range(4)]
    np.testing.assert_allclose(study.bias, np.mean(coef, axis=0) - COEF, rtol=1e-8)


@pytest.mark.slow
def test_shards_and_checkpoints_give_the_whole_run(tmp_path):
    def run(replicates=300, **options):
        return sl.estimator_study(sl.LinearRegression(), PROBLEM, grid={"l2": [0, 1]}, replicates=replicates, **options)

    whole, path = run(), tmp_path / "run.npz"
    run(100, checkpoint=path)
    for other in run(checkpoint=path), sl.load(path), sl.merge([run(shard=(i, 2)) for i in range(2)]):
        assert str(other) == str(whole)
        np.testing.assert_allclose(other.stderr, whole.stderr, rtol=1e-9, atol=1e-15)
    for change in {"level": 0.9}, {"truth": [1, 1, 1]}:
        with pytest.raises(ValueError, match=next(iter(change))):
            run(400, checkpoint=path, **change)


@pytest.mark.parametrize(
    ("model", "source", "options", "message"),
    [
        (sl.Tree(), PROBLEM, {}, "Tree has none"),
        (sl.LinearRegression(), sl.problems.sine(), {}, "no known coefficients"),
        (sl.LinearRegression(sl.Polynomial(2)), PROBLEM, {}, "other columns"),
        (sl.Pipeline(sl.PCA(3), sl.LinearRegression()), PROBLEM, {}, "other columns"),
        (sl.LinearRegression(), sl.problems.poisson(), {}, "another scale"),
        (sl.LinearRegression(), PROBLEM, {"truth": [0, 1, 2, 3]}, "none for the intercept"),
        (sl.LinearRegression(), PROBLEM, {"level": 95}, "between 0 and 1"),
    ],
)
def test_what_has_no_truth_to_compare_with_is_refused(model, source, options, message):
    with pytest.raises(ValueError, match=message):
        sl.estimator_study(model, source, **options)


def test_the_linear_problem_has_the_correlation_and_snr_asked_for():
    data = sl.replay(sl.problems.linear(100_000, coef=COEF, correlation=-0.6, snr=4), 0)
    np.testing.assert_allclose(np.cov(data.x.T)[0], [1, -0.6, 0.36], atol=4 * (2 / 100_000) ** 0.5)
    assert np.var(data.x @ COEF) / np.var(data.y - data.x @ COEF) == pytest.approx(4, rel=4 * (4 / 100_000) ** 0.5)
    for clash in {"coef": COEF, "signal": 1.0}, {"coef": COEF, "n_features": 10}, {"snr": 2, "noise_sd": 1.0}:
        with pytest.raises(ValueError, match="only one"):
            sl.problems.linear(**clash)
    with pytest.raises(ValueError, match="one of them"):
        sl.problems.linear(n_features=2, correlation=0.3, covariance=np.eye(2))
