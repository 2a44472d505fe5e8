import re
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge

import jaxsl as sl
from jaxsl.engine import progress
from jaxsl.runtime import code_space

MODEL = sl.LinearRegression(sl.Polynomial(1))
SINE = sl.problems.sine(30, n_test=20)


def sweep(**arguments):
    return sl.bias_variance(MODEL, SINE, grid={"degree": [1, 3]}, **{"replicates": 333} | arguments)


def numbers(study):
    return np.r_[study.bias2, study.variance, study.train_error, study.largest_share, study.used, *study.stderr]


@pytest.mark.parametrize("chunk_size", [1, 7, 5000])
def test_the_chunk_size_changes_results_only_by_rounding(chunk_size):
    assert_allclose(numbers(sweep(chunk_size=chunk_size)), numbers(sweep()), rtol=1e-9)


@pytest.mark.slow
def test_the_chunk_size_does_not_matter_when_some_training_sets_are_declined():
    rng = np.random.default_rng(0)
    source = sl.Resampled(np.column_stack([rng.normal(size=30), np.arange(30) < 2]), rng.normal(size=30))
    small, large = (sl.bias_variance(sl.LinearRegression(), source, replicates=333, chunk_size=c) for c in (5, None))
    assert 0 < small.counts["rank_deficient"] == large.counts["rank_deficient"] < 333
    assert_allclose(
        [small.error, small.variance, small.stderr.error], [large.error, large.variance, large.stderr.error]
    )


def test_work_on_the_host_is_done_once_for_each_replicate_and_never_for_padding(monkeypatch):
    sizes, fit, x = [], Ridge.fit, np.arange(31.0)
    monkeypatch.setattr(Ridge, "fit", lambda self, X, y: (sizes.append(len(y)), fit(self, X, y))[1])
    sl.cross_validate(Ridge(), x, np.sin(x), folds=3)
    assert sorted(size for size in sizes if size in (20, 21)) == [20, 21, 21]


def test_a_seed_gives_the_same_bits_and_another_seed_gives_others():
    assert_array_equal(numbers(sweep(seed=5)), numbers(sweep(seed=5)))
    assert len({sweep(seed=seed).error[0] for seed in (5, 6, 5 + 2**32)}) == 3


@pytest.mark.slow
@pytest.mark.parametrize("source", ["simulated", "resampled"])
def test_a_second_call_with_new_data_seed_and_penalties_compiles_nothing(source, compilations):
    def run(seed):
        x, y = np.random.default_rng(seed).normal(size=(2, 37))
        data = sl.Resampled(x, y) if source == "resampled" else sl.problems.sine(37, 0.1 * seed, n_test=11)
        sl.fit(sl.LinearRegression(l2=seed), x, y, seed=seed)
        return sl.bias_variance(MODEL, data, grid={"l2": [seed, 2.5 * seed]}, seed=seed)

    first = run(1)
    assert compilations
    compilations.clear()
    assert (run(2).error != first.error).all()
    assert not compilations


def test_progress_on_request_shows_the_count_the_rate_and_the_time_left(capsys):
    sweep(progress=True)
    out, err = capsys.readouterr()
    assert not out
    assert re.search(r"\[#+\] 333/333 replicates, [\d,]+/s, 0:00:00 left *\n$", err)


@pytest.mark.parametrize(
    ("terminal", "long", "asked", "shown"),
    [(True, True, None, True), (True, False, None, False), (False, True, None, False), (True, True, False, False)],
)
def test_progress_appears_unasked_only_for_a_long_run_on_a_terminal(terminal, long, asked, shown, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0 if long else 1e9)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    sweep(progress=asked)
    assert ("replicates" in capsys.readouterr().err) == shown


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the limit on memory maps is Linux's")
def test_compiled_programs_are_dropped_before_memory_maps_run_out(tmp_path):
    """In a process of its own, whose limit is made to seem a little above what one study needs."""
    code = f"""
import pathlib, jaxsl as sl
from jaxsl.runtime import code_space
def maps_after(n):
    sl.simulate(lambda key, x, y, w: {{"mean": y.mean()}}, sl.problems.sine(n), replicates=2)
    return code_space.share_used() * int(code_space._LIMIT.read_text())
first, second = maps_after(3), maps_after(4)
code_space._LIMIT = pathlib.Path({str(tmp_path / "limit")!r})
code_space._LIMIT.write_text(str(int(second / 0.7)))
print(second - first, max(maps_after(n) for n in range(5, 11)) - second)
"""
    each, growth = map(float, subprocess.check_output([sys.executable, "-c", code]).split())
    assert growth < 3 * each


@pytest.mark.skipif(sys.platform != "linux", reason="the limit on memory maps is Linux's")
def test_a_grid_of_too_many_programs_is_refused_before_compiling(compilations, tmp_path, monkeypatch):
    monkeypatch.setattr(code_space, "_LIMIT", tmp_path / "limit")
    (tmp_path / "limit").write_text("65530")
    sizes, sine, x = range(1, 301), sl.problems.sine(), np.arange(20.0)
    for call in (
        lambda: sl.bias_variance(sl.MLP(), sine, grid={"hidden": sizes}),
        lambda: sl.simulate(lambda key, x, y, weights: {"mean": y.mean()}, sine, grid={"n_train": sizes}),
        lambda: sl.cross_validate(sl.MLP(), x, x, grid={"hidden": sizes}),
    ):
        with pytest.raises(ValueError, match="300 compiled programs, and the limit here is 262"):
            call()
    assert not compilations
