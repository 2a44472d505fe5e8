"""A saved file holds no data that its result does not need, and belongs to one model."""

import errno
import fcntl

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxsl as sl
from jaxsl.files import storage
from jaxsl.runtime.fingerprints import Fingerprint
from tests.files.test_saved_format import holds

RNG = np.random.default_rng(0)
X, SALARIES = RNG.normal(size=(20, 2)), RNG.uniform(2e4, 9e4, 1000)
Y = X @ [1.0, -1.0] + RNG.normal(size=20)


class Relative(eqx.Module):
    salaries: np.ndarray

    def __call__(self, x):
        return x / jnp.mean(self.salaries)


class Staff(sl.Source):
    def sample(self, input_key, label_key):
        y = jax.random.choice(input_key, jnp.asarray(SALARIES), (30,))
        return jax.random.normal(label_key, (30, 1)), y, None

    def test_set(self, key):
        return sl.TestSet(jnp.zeros((1, 1)), jnp.full(1, 5e4), noise=1.0)


def unrolled(x):
    return sum(jnp.tanh(x * 1e4 - salary) for salary in SALARIES[:5]) + x


@pytest.mark.slow
@pytest.mark.parametrize("basis", [lambda x: x / jnp.mean(SALARIES), Relative(SALARIES), unrolled])
def test_a_saved_fit_lacks_the_array_that_its_basis_reads(basis, tmp_path):
    (fit := sl.fit(model := sl.LinearRegression(basis), X, Y)).save(path := tmp_path / "fit.npz")
    assert not holds(path, SALARIES)
    np.testing.assert_array_equal(sl.load(path, model).predict(X), fit.predict(X))


@pytest.mark.slow
def test_a_saved_fit_lacks_the_array_of_the_basis_that_tuned_chose(tmp_path):
    model = sl.Tuned(sl.LinearRegression(), {"basis": [Relative(SALARIES), Relative(SALARIES[::2])]}, folds=2)
    sl.fit(model, X, Y).save(tmp_path / "fit.npz")
    assert not holds(tmp_path / "fit.npz", SALARIES)


@pytest.mark.slow
@pytest.mark.parametrize("column", [X[:, 1] > 0, pd.Categorical(np.resize([4, 8], 20), [4, 6, 8])])
def test_a_saved_pipeline_on_a_typed_column_takes_its_own_model(column, tmp_path):
    table, model = pd.DataFrame({"a": X[:, 0], "b": column}), sl.Pipeline(sl.Impute(), sl.LinearRegression(unrolled))
    (fit := sl.fit(model, table, Y)).save(tmp_path / "fit.npz")
    np.testing.assert_array_equal(sl.load(tmp_path / "fit.npz", model).predict(table), fit.predict(table))
    with pytest.raises(ValueError, match=r"fitted, Pipeline\(Impute\(\), LinearRegression\(basis=unrolled\)\)"):
        sl.load(tmp_path / "fit.npz", sl.Pipeline(sl.Impute(), sl.Standardize(), model.model))


@pytest.mark.slow
def test_a_checkpoint_lacks_the_rows_that_a_source_draws_and_a_basis_sees(tmp_path):
    sl.bias_variance(sl.LinearRegression(), Staff(), replicates=8, checkpoint=tmp_path / "source.npz")
    assert not holds(tmp_path / "source.npz", SALARIES)
    source = sl.Resampled(X[5:], Y[5:], X[:5], Y[:5])
    sl.bias_variance(sl.LinearRegression(lambda x: x), source, replicates=8, checkpoint=tmp_path / "basis.npz")
    assert holds(tmp_path / "basis.npz", X[:5]) and not holds(tmp_path / "basis.npz", X[5:])


@pytest.mark.parametrize(("change", "is_same"), [(1e-15, True), (1e-7, False)])
def test_a_fingerprint_forgives_rounding_and_notices_one_changed_entry_that_no_example_shows(change, is_same, x64):
    def fingerprint(table):
        return Fingerprint.of(["basis"], lambda number: jnp.asarray(table)[number])

    changed = SALARIES * (1 + 1e-15 * RNG.normal(size=1000))
    changed[777] *= 1 + change
    assert fingerprint(SALARIES).same_program(fingerprint(changed)) == is_same


@pytest.mark.slow
@pytest.mark.parametrize("model", [sl.Tree(), sl.NearestNeighbors(2), sl.KernelRidge(), sl.Bagging(sl.Tree(), 3)])
def test_a_saved_fit_lacks_the_rows_of_weight_0(model, tmp_path):
    weights = 1.0 * (np.arange(20) % 4 > 0)
    fits = sl.fit(model, X, Y, weights), sl.cross_validate(model, X, Y, weights=weights, folds=2).fit
    for fit in fits:
        fit.save(path := tmp_path / "fit.npz")
        assert not holds(path, np.column_stack([X, Y])[weights == 0])
    np.testing.assert_allclose(fits[0].predict(X), sl.fit(model, X[weights > 0], Y[weights > 0]).predict(X))


def test_a_level_that_only_rows_of_weight_0_hold_is_neither_saved_nor_accepted(tmp_path):
    table = pd.DataFrame({"town": ["Lyon", "Hidden", "Oslo", "Lyon", "Oslo"]})
    model, y, weights = sl.Pipeline(sl.OneHot(), sl.LinearRegression()), [1, 9, 4, 3, 6], [1, 0, 1, 1, 1]
    fit = sl.fit(model, table, y, weights)
    fit.save(tmp_path / "fit.npz")
    assert b"Hidden" not in (tmp_path / "fit.npz").read_bytes() and b"Oslo" in (tmp_path / "fit.npz").read_bytes()
    np.testing.assert_allclose(fit.predict(table.iloc[[0, 2]]), [2, 5])
    with pytest.raises(ValueError, match="'Hidden' in row 1, which the training data lack"):
        fit.predict(table)
    with pytest.raises(ValueError, match="'Hidden' in row 1, which the training data lack"):
        sl.bias_variance(model, sl.Resampled(table, y, table, y, weights=weights))


def test_rows_of_weight_0_do_not_disguise_a_column_of_names():
    table = pd.DataFrame({"who": [f"person {i}" for i in range(100)]})
    with pytest.raises(ValueError, match="50 levels in 50 rows"):
        sl.fit(sl.Pipeline(sl.OneHot(), sl.LinearRegression()), table, np.arange(100), np.arange(100) % 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fitted", "other", "cause"),
    [
        (sl.LinearRegression(lambda x: jnp.sin(x)), sl.LinearRegression(lambda x: jnp.exp(x)), "computes something"),
        (sl.LinearRegression(sl.GaussianBumps(3, 0.5)), sl.LinearRegression(sl.GaussianBumps(3, 2.0)), "0.5 against 2"),
        (sl.KernelRidge(width=1.0), sl.KernelRidge(width=3.0), "width is 1.0 against 3.0"),
    ],
)
def test_a_saved_fit_refuses_another_model(fitted, other, cause, tmp_path):
    sl.fit(fitted, X, Y).save(tmp_path / "fit.npz")
    with pytest.raises(ValueError, match=f"not the one that was fitted.*{cause}"):
        sl.load(tmp_path / "fit.npz", other)


@pytest.mark.filterwarnings("ignore:.*flock")
def test_a_file_system_without_flock_keeps_a_checkpoint_for_one_run(monkeypatch, tmp_path):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    path = tmp_path / "run.npz"
    for replicates in 8, 16:
        sl.bias_variance(sl.LinearRegression(), sl.Resampled(X, Y), replicates=replicates, checkpoint=path)
    assert sl.load(path).replicates == 16 and list(tmp_path.iterdir()) == [path]
    with storage.reserved(path, "checkpoint"), pytest.raises(ValueError, match="in use by another run"):
        sl.bias_variance(sl.LinearRegression(), sl.Resampled(X, Y), replicates=32, checkpoint=path)
