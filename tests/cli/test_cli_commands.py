import os
import platform
import signal
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, LeaveOneGroupOut, LeaveOneOut, PredefinedSplit, cross_val_score

import jaxsl as sl
from jaxsl.cli.dataset import read_datasets
from jaxsl.cli.models import Models
from jaxsl.cli.options import DataOptions, ModelOptions
from jaxsl.engine.progress import Progress
from tests.cli_runs import as_json, error_of, run

SINE = "bias-variance --problem sine --n-train 30 --n-test 20 --noise-sd 0.2 --grid degree=1,2 --chunk-size 64"
RIDGE = "cv data.csv --target y --features a,b --grid l2=0.1,10"


@pytest.fixture(autouse=True)
def frame(tmp_path, monkeypatch):
    """The rows of data.csv, in a scratch working folder."""
    monkeypatch.chdir(tmp_path)
    a, b, noise = np.random.default_rng(0).normal(size=(3, 40))
    frame = pd.DataFrame({"a": a, "b": b, "y": a + noise, "w": 1 + np.arange(40) % 3, "site": list("pqrsttsrqp") * 4})
    frame = frame.assign(kind=np.where(frame.y > 0, "up", "down"))
    frame.to_csv("data.csv", index=False)
    return frame


@pytest.fixture(scope="module")
def whole():
    model, source = sl.LinearRegression(basis=sl.Polynomial(1)), sl.problems.sine(30, 0.2, 20)
    return sl.bias_variance(model, source, grid={"degree": [1, 2]}, replicates=256, chunk_size=64)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "splitter"),
    [
        ("--no-shuffle", KFold(5)),
        ("--systematic", PredefinedSplit(np.arange(40) % 5)),
        ("--folds loo", LeaveOneOut()),
        ("--fold-column site", LeaveOneGroupOut()),
    ],
)
def test_cv_matches_scikit_learn(frame, options, splitter):
    folds = list(splitter.split(frame, groups=frame.site if "site" in options else None))
    X, y = frame[["a", "b"]].to_numpy(), frame.y.to_numpy()
    expected = [-cross_val_score(Ridge(l2), X, y, cv=folds, scoring="neg_mean_squared_error") for l2 in (0.1, 10)]
    np.testing.assert_allclose(as_json(f"{RIDGE} {options}")["fold_errors"], expected, rtol=1e-9)


@pytest.mark.slow
def test_cv_saves_what_show_prints_and_groups_are_no_feature(frame):
    X, model = frame[["a", "b"]], sl.LinearRegression()
    options = {"weights": frame.w, "groups": frame.site, "repeats": 2, "seed": 4}
    expected = sl.cross_validate(model, X, frame.y, grid={"l2": [0.1, 10]}, **options)
    found = as_json(
        "cv data.csv --target y --ignore kind --weights w --groups site --repeats 2 --seed 4 --grid l2=0.1,10 "
        "--out cv.npz --save-fit fit.npz"
    )
    assert found == expected.to_dict() == as_json("show cv.npz")
    assert run("show cv.npz --csv cv.csv --plot cv.svg").stdout == f"{expected}\n"
    np.testing.assert_allclose(pd.read_csv("cv.csv").error, expected.error, rtol=1e-12)
    assert "<svg" in Path("cv.svg").read_text(encoding="utf-8")

    ridge = Ridge(found["best"]["l2"]).fit(X, frame.y, frame.w)
    np.testing.assert_allclose(as_json("show fit.npz --csv fit.csv")["coef"], ridge.coef_, rtol=1e-9)
    assert pd.read_csv("fit.csv", index_col="name").value["coef[1]"] == pytest.approx(ridge.coef_[1], rel=1e-9)
    shown = [line.split() for line in run("show fit.npz").stdout.splitlines()]
    shown.remove(["best", "l2", "=", str(found["best"]["l2"])])
    assert shown == [line.split() for line in str(expected.fit).splitlines()]
    assert "cannot draw a fit" in error_of("show fit.npz --plot fit.png")


def test_cv_stratifies_classifiers_unless_told_not_to(frame):
    line = "cv data.csv --target kind --features a,b --model nearest-mean --loss brier"
    found = [as_json(line), as_json(line + " --no-stratify")]
    for result, stratify in zip(found, (True, False), strict=True):
        expected = sl.cross_validate(sl.NearestMean(), frame[["a", "b"]], frame.kind, loss="brier", stratify=stratify)
        assert result == expected.to_dict()
    assert found[0]["error"] != found[1]["error"]


def test_cv_fails_when_no_cell_can_be_fitted():
    assert "diverged" in error_of("cv data.csv --target y --features a,b --solver gd --learning-rate 100 --out cv.npz")
    assert sl.load("cv.npz").counts["diverged"] == 5


def test_long_group_numbers_stay_apart_and_gaps_are_named():
    Path("ids.csv").write_text("x,y,id\n1,2,9007199254740992\n2,1,9007199254740993\n3,5,\n")
    assert "line 4" in error_of("cv ids.csv --target y --groups id")
    with pytest.warns(UserWarning, match="dropped 1 of 3"):
        rows, _ = read_datasets(DataOptions(Path("ids.csv"), "y", drop_missing=True), False, groups="id")
    assert list(rows.X) == ["x"] and len(set(rows.groups)) == 2


@pytest.mark.slow
def test_shards_merge_into_the_whole_run(whole):
    assert "only part of the run" in run(f"{SINE} --replicates 256 --shard 0/2 --out 0.npz").stdout
    assert run(f"{SINE} --replicates 256 --shard 1/2 --checkpoint 1.npz").exit_code == 0
    merged = as_json("merge 0.npz 1.npz --out all.npz")
    np.testing.assert_allclose(merged["variance"], whole.variance, rtol=1e-10)
    assert merged == as_json("show all.npz") and merged["replicates"] == 256

    before = Path("1.npz").read_bytes()
    os.link("1.npz", "link.npz")
    for name in "./1.npz", "link.npz":
        assert "would be overwritten" in error_of(f"merge 0.npz 1.npz --out {name}")
    assert Path("1.npz").read_bytes() == before
    assert "overlap" in error_of("merge 0.npz 0.npz --out twice.npz") and not Path("twice.npz").exists()
    assert run("merge 0.npz --out half.npz").stderr.startswith("Warning: This is only part")


@pytest.mark.parametrize("checkpoint", ["--checkpoint run.npz", ""])
def test_ctrl_c_exits_130_with_one_line_and_the_run_resumes(whole, monkeypatch, request, checkpoint):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    with monkeypatch.context() as patch:
        patch.setattr(Progress, "update", lambda *_: signal.raise_signal(signal.SIGINT))
        result = run(f"{SINE} --replicates 256 {checkpoint}")
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (130, "", 1)
    assert ("run.npz" in result.stderr) == Path("run.npz").exists() == bool(checkpoint)
    np.testing.assert_allclose(as_json(f"{SINE} --replicates 256 {checkpoint}")["error"], whole.error, rtol=1e-10)


def test_stopping_rules_end_a_run_early():
    assert as_json(f"{SINE} --replicates 100000 --rtol 0.5")["replicates"] == 256
    assert "stopped by max_seconds" in run(f"{SINE} --replicates 100000 --max-seconds 1e-6").stdout


@pytest.mark.parametrize(("step", "option"), [("table", ""), ("plot", "--plot a.png")])
def test_the_result_is_saved_before_anything_else_can_fail(whole, monkeypatch, step, option):
    def fail(*_):
        raise OSError("No space left")

    monkeypatch.setattr(sl.Study, step, fail)
    assert "No space left" in error_of(f"{SINE} --replicates 256 --out run.npz {option}")
    np.testing.assert_array_equal(sl.load("run.npz").error, whole.error)


@pytest.mark.slow
def test_show_opens_a_simulation():
    simulation = sl.simulate(lambda key, x, y, w: {"mean": y.mean()}, sl.problems.sine(5), replicates=64)
    simulation.save("simulation.npz")
    assert as_json("show simulation.npz") == simulation.to_dict()
    assert run("show simulation.npz --plot a.png").exit_code == 0 and Path("a.png").read_bytes().startswith(b"\x89PNG")


def test_network_options():
    def build(**options):
        return Models(ModelOptions(**{"model": ["mlp"]} | options), DataOptions(), {}).build(None)

    assert build() == sl.MLP()
    assert build(hidden="8,4", activation="relu", l2=1) == sl.MLP((8, 4), "relu", 1)
    assert build(task="classification") == build(model=["mlp,lda"])["mlp"] == sl.MLP(task="classification")
    assert build(solver="sgd", learning_rate=0.1).solver == sl.SGD(learning_rate=0.1)
    linear, network = build(model=["linear,mlp"], max_steps=7).values()
    assert (linear.solver, network.solver.max_steps, network.solver.optimizer) == (None, 7, sl.MLP().solver.optimizer)


@pytest.mark.slow
def test_a_network_classifies_on_a_problem_with_classes():
    line = "bias-variance --problem fish --n-train 20 --n-test 10 --model mlp --hidden 3 --max-steps 5 --replicates 8"
    assert as_json(line)["loss"] == "zero_one"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("cv", "Give a FILE"),
        (f"{RIDGE} --folds 1", "at least 2, or loo"),
        (f"{RIDGE} --folds ten", "at least 2, or loo"),
        (f"{RIDGE} --folds 41", "only 40 rows"),
        (f"{RIDGE} --folds 6 --groups site", "only 5 groups"),
        (f"{RIDGE} --folds 3 --fold-column site", "--folds has no effect"),
        (f"{RIDGE} --folds loo --repeats 2", "--repeats has no effect"),
        (f"{RIDGE} --no-shuffle --repeats 2", "--repeats has no effect"),
        (f"{RIDGE} --systematic --no-shuffle", "--no-shuffle has no effect"),
        (f"{RIDGE} --systematic --groups site", "split the --groups"),
        (f"{RIDGE} --no-stratify", "--no-stratify has no effect"),
        (f"{RIDGE} --groups y", "--groups and --target"),
        (f"{RIDGE} --fold-column town", "no column 'town' for --fold-column"),
        (f"{RIDGE} --out data.csv", "an input file"),
        (f"{RIDGE} --hidden 3", "--hidden has no effect"),
        (f"{RIDGE} --model mlp --hidden wide", "32,16"),
        (f"{RIDGE} --model mlp --task ranking", "regression or classification"),
        (f"{RIDGE} --model mlp,lda --task regression", "mixes mlp"),
        ("cv data.csv --target kind --features a --model mlp", "--task classification"),
        (f"{SINE} --shard 0/2 --json", "saved nowhere"),
        (f"{SINE} --shard 2/2 --out a.npz", "0 to N-1"),
        (f"{SINE} --shard 1 --out a.npz", "I/N"),
        (f"{SINE} --shard 0/2 --rtol 0.1 --out a.npz", "cannot be combined"),
        (f"{SINE} --max-seconds 0", "max_seconds must be"),
        (f"{SINE} --out absent/a.npz", "does not exist"),
        (f"{SINE} --out {'a' * 250}", "cannot be written"),
        (f"{SINE} --checkpoint a.npz --csv a.npz", "would be overwritten"),
        (f"{SINE} --checkpoint data.csv", "not a file that jaxsl saved"),
        ("show absent.npz", "cannot be read"),
        ("show data.csv", "not a file that jaxsl saved"),
        ("show a.npz --csv a.npz", "an input file"),
        ("merge a.npz b.npz", "--out"),
    ],
)
def test_bad_input_exits_2_with_one_line_and_writes_nothing(line, message):
    assert message in error_of(line)
    assert os.listdir() == ["data.csv"]


def test_info_lists_versions_devices_and_the_cache(monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices("cpu"))
    text = " ".join(run("info").stdout.split())
    assert f"Python {platform.python_version()} jaxsl {sl.__version__} jax {jax.__version__}" in text
    assert all(f"{name} {metadata.version(name)}" in text for name in ("jaxlib", "numpy", "scikit-learn"))
    assert "cpu:0" in text and "GiB" in text and "Compilation cache:" in text


@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_info_says_when_jax_cannot_use_a_gpu(kind, monkeypatch):
    device = SimpleNamespace(platform=kind, id=0, device_kind="NVIDIA H100", memory_stats=lambda: None)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    text = run("info").stdout
    for advice in "JAX sees no GPU", '"jaxsl[cuda]"', '"jaxsl[cuda12]"', "JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES":
        assert (advice in text) == (kind == "cpu")
