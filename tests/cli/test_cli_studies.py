"""The textbook learners on the command line, and the options of studies for a paper."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Lasso, LinearRegression, PoissonRegressor
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor

import jaxsl as sl
from tests.cli_runs import as_json, error_of, output_of

CV = "cv data.csv --features a,b,c --no-shuffle"
INPUTS = ["a", "b", "c"]


@pytest.fixture(autouse=True)
def frame(tmp_path, monkeypatch):
    """The rows of data.csv, in a scratch working folder."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(50, 3)) * [1, 3, 0.5], columns=INPUTS)
    frame["y"] = rng.poisson(np.exp(1 + 0.5 * frame.a)) + rng.random(50)
    frame["kind"] = np.where(frame.a + rng.normal(size=50) > 0, "up", "down")
    frame.to_csv("data.csv", index=False)
    return frame


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "peer"),
    [
        ("--model knn --k 3 --standardize", make_pipeline(StandardScaler(), KNeighborsRegressor(3))),
        ("--model tree --max-depth 2 --min-leaf 6", DecisionTreeRegressor(max_depth=2, min_samples_leaf=6)),
        ("--model subset --size 1", make_pipeline(SelectKBest(f_regression, k=1), LinearRegression())),
        ("--model kernel --width 2 --l2 0.5 --no-intercept", KernelRidge(0.5, kernel="rbf", gamma=1 / 8)),
        ("--model poisson --loss squared", PoissonRegressor(alpha=0, solver="newton-cholesky", tol=1e-12)),
        ("--l1 24", Lasso(24 / (2 * 40), tol=1e-12)),
    ],
)
def test_a_learner_matches_scikit_learn(frame, options, peer):
    expected = -cross_val_score(peer, frame[INPUTS], frame.y, cv=KFold(5), scoring="neg_mean_squared_error")
    np.testing.assert_allclose(as_json(f"{CV} --target y {options}")["fold_errors"], expected, rtol=1e-6)


def test_neighbours_classify_and_are_scored_by_auc(frame):
    def area(model, X, y):
        return roc_auc_score(y == "up", model.predict_proba(X)[:, 1])

    expected = [
        1 - cross_val_score(KNeighborsClassifier(k), frame[INPUTS], frame.kind, cv=KFold(5), scoring=area)
        for k in (3, 7)
    ]
    found = as_json(f"{CV} --target kind --model knn --task classification --grid k=3,7 --no-stratify --loss auc")
    np.testing.assert_allclose(found["fold_errors"], expected, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "model"),
    [
        ("--model forest --members 4 --max-depth 2 --max-features 2", sl.Bagging(sl.Tree(2, max_features=2), 4)),
        ("--bag 3 --bag-scheme subsample --l2 1", sl.Bagging(sl.LinearRegression(l2=1), 3, "subsample")),
    ],
)
def test_an_ensemble_gives_the_librarys_result(frame, options, model):
    expected = sl.cross_validate(model, frame[INPUTS], frame.y, shuffle=False)
    np.testing.assert_allclose(as_json(f"{CV} --target y {options}")["fold_errors"], expected.fold_errors, rtol=1e-10)


@pytest.mark.slow
def test_linked_keys_and_integrated_noise_give_the_librarys_result():
    grid = {("n_train", "n_features"): [(12, 3), (24, 6)], "snr": [1, 4]}
    source = sl.problems.linear(n_test=20, correlation=0.5, snr=1)
    expected = sl.bias_variance(sl.LinearRegression(l2=1), source, grid=grid, replicates=32, integrate_noise=True)
    found = as_json(
        "bias-variance --problem linear --n-test 20 --correlation 0.5 --l2 1 --grid n-train,n_features=12:3,24:6 "
        "--grid snr=1,4 --replicates 32 --integrate-noise --latex table.tex --csv cells.csv"
    )
    assert found == expected.to_dict()
    assert Path("table.tex").read_text(encoding="utf-8") == expected.to_latex()
    assert pd.read_csv("cells.csv").n_features.tolist() == [3, 3, 6, 6]


@pytest.mark.slow
def test_an_estimator_study_gives_the_librarys_result_whole_or_in_shards():
    line = (
        "estimator-study --problem linear --coef 1,-0.5 --snr 2 --grid n_train=10,20 --truth 1,0 --level 0.8 "
        "--replicates 128 --chunk-size 64"
    )
    source, settings = sl.problems.linear(coef=[1, -0.5], snr=2), {"replicates": 128, "chunk_size": 64}
    expected = sl.estimator_study(
        sl.LinearRegression(), source, grid={"n_train": [10, 20]}, truth=[1, 0], level=0.8, **settings
    )
    assert as_json(f"{line} --plot study.svg --csv study.csv --latex study.tex") == expected.to_dict()
    assert "<svg" in Path("study.svg").read_text(encoding="utf-8")
    np.testing.assert_allclose(pd.read_csv("study.csv").coverage, expected.coverage.ravel())
    assert Path("study.tex").read_text(encoding="utf-8") == expected.to_latex()

    output_of(f"{line} --shard 0/2 --out 0.npz")
    output_of(f"{line} --shard 1/2 --checkpoint 1.npz")
    np.testing.assert_allclose(as_json("merge 0.npz 1.npz --out all.npz")["mse"], expected.mse, rtol=1e-10)
    assert "needs a fit" in error_of("show all.npz --summary")


def test_coef_reaches_a_problem_of_counts():
    expected = sl.estimator_study(sl.PoissonRegression(), sl.problems.poisson(30, [0.3]), replicates=32)
    assert (
        as_json("estimator-study --problem poisson --model poisson --coef 0.3 --n-train 30 --replicates 32")
        == expected.to_dict()
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{CV} --target y --model subset", "needs --size"),
        (f"{CV} --target y --model forest --bag 3", "bagged already"),
        (f"{CV} --target y --bag-scheme none", "without --bag"),
        (f"{CV} --target y --model knn --l1 1", "--l1 has no effect"),
        ("bias-variance --problem linear --coef 1,x", "--coef must list numbers"),
        ("bias-variance --problem linear --snr 2 --noise-sd 1", "snr"),
        ("bias-variance --problem logistic --model lda --snr 2", "--snr has no effect"),
        ("bias-variance --problem sine --model tree --integrate-noise", "linear in"),
        ("estimator-study data.csv --target y", "--truth"),
        ("estimator-study --problem linear --truth a", "--truth must list numbers"),
        ("estimator-study --problem linear --level 95", "level"),
        ("estimator-study --problem linear --shard 0/2", "saved nowhere"),
    ],
)
def test_bad_input_exits_2_with_one_line(line, message):
    assert message in error_of(line)
