"""A user's function is what it computes now, however it reaches its values."""

import argparse
import dataclasses
import functools
import json
import pickle
import random
import types
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.interpolate
import scipy.stats
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import jaxsl as sl

DESIGN = np.array([[-1.0], [1.0]])
RNG = np.random.default_rng(0)
X = RNG.normal(size=(20, 2))
Y = X[:, 0] + RNG.normal(size=20)
SLOPE = 1.0


class Constant(sl.Model):
    """Predicts `settings.value`, or 0."""

    settings: Any = None

    def train(self, key, x, y, weights):
        return None, None

    def apply(self, params, x):
        return jnp.full(len(x), 0.0 if self.settings is None else self.settings.value)


@dataclasses.dataclass(slots=True)
class Settings:
    value: float = 1.0


def by_teacher():
    teacher = LinearRegression().fit(DESIGN, DESIGN[:, 0])
    return lambda x: x @ teacher.coef_, lambda: teacher.fit(DESIGN, 3 * DESIGN[:, 0])


def by_slots():
    settings = Settings()
    return lambda x: settings.value * x[:, 0], lambda: setattr(settings, "value", 3.0)


def by_distribution():
    law = scipy.stats.norm(loc=1.0)
    return lambda x: law.mean() * x[:, 0], lambda: law.kwds.update(loc=3.0)


def by_interpolator():
    line = scipy.interpolate.make_interp_spline([0, 1], [1.0, 1.0], k=1)
    return lambda x: line(0.5) * x[:, 0], lambda: line.c.fill(3.0)


def by_package():
    package = types.ModuleType("package")
    package.settings = types.ModuleType("settings")
    package.settings.X = 1.0
    return lambda x: package.settings.X * x[:, 0], lambda: setattr(package.settings, "X", 3.0)


def by_array_in_place():
    coef = np.ones(1)
    return lambda x: x @ coef, lambda: coef.fill(3.0)


def by_branch_within_a_loop():
    flags = []

    def truth(x):
        return jax.lax.fori_loop(0, 1, lambda _, v: v + v + v if flags else v, x[:, 0])

    return truth, lambda: flags.append(True)


def by_callback():
    settings = Settings()

    def truth(x):
        value = settings.value
        return jax.pure_callback(lambda x: value * np.sign(x), x[:, 0], x[:, 0], vmap_method="expand_dims")

    return lambda x: truth(x.astype("float32")), lambda: setattr(settings, "value", 3.0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        by_teacher,
        by_slots,
        by_distribution,
        by_interpolator,
        by_package,
        by_array_in_place,
        by_branch_within_a_loop,
        by_callback,
    ],
)
def test_three_times_the_slope_gives_nine_times_the_squared_bias(build):
    truth, triple = build()
    source, model = sl.Simulated(truth, DESIGN, noise_sd=0.0), Constant()
    assert sl.bias_variance(model, source, replicates=2).bias2 == pytest.approx(1)
    triple()
    assert sl.bias_variance(model, source, replicates=2).bias2 == pytest.approx(9)


@pytest.mark.slow
def test_an_object_in_a_models_field_is_read_anew():
    model, zeros = Constant(Settings()), np.zeros(20)
    source = sl.Resampled(X, zeros, X, zeros)
    for model.settings.value in 1.0, 3.0:
        expected = pytest.approx(model.settings.value**2)
        assert sl.bias_variance(model, source, replicates=2).error == expected
        assert sl.cross_validate(model, X, zeros).error == expected
        assert sl.fit(model, X, zeros).train_error == expected


@pytest.mark.slow
def test_every_entry_point_sees_a_new_noise_level():
    settings = Settings()
    source = sl.Simulated(
        lambda x: 0 * x[:, 0], DESIGN, lambda x: settings.value + 0 * x[:, 0], errors=lambda key, n: jnp.ones(n)
    )
    fit = sl.fit(Constant(), DESIGN, [0, 0])

    def mean_square(key, x, y, weights):
        return {"square": (y**2).mean()}

    for settings.value in 1.0, 3.0:
        found = [
            sl.bayes_error(source).value,
            fit.generalization_error(source).error.value,
            np.mean(sl.replay(source, 0).y ** 2),
            sl.simulate(mean_square, source, replicates=2).mean["square"],
            sl.exact_bias_variance(sl.LinearRegression(), source).noise,
        ]
        np.testing.assert_allclose(found, settings.value**2)


def test_a_schedule_within_a_built_optimiser_is_read_anew():
    settings = Settings(0.1)
    solver = sl.GradientDescent(tol=None, max_steps=1, optimizer=optax.sgd(lambda step: settings.value))

    class Level(Constant):
        solver: Any = None
        train = sl.Model.train

        def init(self, key, x):
            return jnp.zeros(())

        def apply(self, params, x):
            return jnp.full(len(x), params)

        def loss(self, output, y):
            return (output - y) ** 2

    for settings.value in 0.1, 0.3:  # one step from 0 towards y = 1 ends at twice the rate
        error = sl.cross_validate(Level(solver=solver), X, np.ones(20)).error
        assert error == pytest.approx((1 - 2 * settings.value) ** 2)


def scaled(x):
    return SLOPE * x


@pytest.mark.slow
def test_what_is_computed_later_refuses_a_function_that_has_changed(monkeypatch):
    model, x = sl.LinearRegression(scaled), np.arange(10.0)
    fit, cv = sl.fit(model, x, 2 * x), sl.cross_validate(model, x, 2 * x)
    study = sl.bias_variance(model, sl.Resampled(x, 2 * x), replicates=2)
    assert fit.predict([1]) == pytest.approx(2)
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "SLOPE", 5.0)
        later = functools.partial(fit.predict, [1]), functools.partial(fit.predict, [1, 1]), cv.refit, study.plot_fits
        for call in (*later, functools.partial(study.replay, 0)):
            with pytest.raises(ValueError, match=r"model\.basis computes something else"):
                call()
        assert sl.fit(model, x, 2 * x).coef == pytest.approx(0.4)
    assert fit.predict([1]) == pytest.approx(2)


def scaled_step(carry, x):
    return carry, SLOPE * x


def scaled_turn(number, x):
    return SLOPE * x


def scaled_once(state):
    return False, SLOPE * state[1]


WRAPPED = {"checkpoint": jax.checkpoint(scaled), "jit": jax.jit(scaled)}
INNER = {
    "cond": lambda x: jax.lax.cond(x.sum() < 99, scaled, scaled, x),
    "cond in vmap": jax.vmap(lambda x: jax.lax.cond(x.sum() < 99, scaled, scaled, x)),
    "scan": lambda x: jax.lax.scan(scaled_step, 0.0, x)[1],
    "fori_loop": lambda x: jax.lax.fori_loop(0, 1, scaled_turn, x),
    "while_loop": lambda x: jax.lax.while_loop(lambda state: state[0], scaled_once, (True, x))[1],
} | WRAPPED


@pytest.mark.slow
@pytest.mark.parametrize("name", INNER)
def test_a_named_function_that_jax_traces_once_is_read_anew(name, monkeypatch):
    source = sl.Simulated(INNER[name], DESIGN, noise_sd=0.0)
    for slope in 1.0, 3.0:
        monkeypatch.setitem(globals(), "SLOPE", slope)
        assert sl.bias_variance(Constant(), source, replicates=2).bias2 == pytest.approx(slope**2)


def test_an_unchanged_named_branch_compiles_nothing_the_second_time(compilations):
    def halved(x):
        return x / 2

    source = sl.Simulated(lambda x: jax.lax.cond(x.sum() < 99, halved, halved, x), DESIGN, noise_sd=0.0)
    for _ in range(2):
        compilations.clear()
        sl.bias_variance(Constant(), source, replicates=2)
    assert not compilations


@pytest.mark.slow
def test_a_fit_refuses_a_change_within_a_named_branch(monkeypatch):
    fit = sl.fit(sl.LinearRegression(INNER["cond"]), [0, 1], [0, 2])
    assert fit.predict([1]) == pytest.approx(2)
    monkeypatch.setitem(globals(), "SLOPE", 5.0)
    with pytest.raises(ValueError, match=r"model\.basis computes something else"):
        fit.predict([1, 1, 1])


@pytest.mark.slow
def test_functions_are_compared_cell_by_cell(tmp_path):
    line, square, same_line = (lambda x: x), (lambda x: x**2), (lambda x: x)

    def study(last, **options):
        grid = {"basis": [line, square, last]}
        return sl.bias_variance(sl.LinearRegression(l2=1.0), sl.Resampled(X, Y), grid=grid, replicates=128, **options)

    study(line, shard=(0, 2), checkpoint=(path := tmp_path / "run.npz"))
    assert len(sl.load(path)._record.identity.functions) == 2
    merged = sl.merge([path, study(same_line, shard=(1, 2))])
    assert merged.error[2] == pytest.approx(merged.error[0])
    with pytest.raises(ValueError, match=r"model\.basis is not the same"):
        sl.merge([path, study(square, shard=(1, 2))])
    with pytest.raises(ValueError, match=r"model\.basis is not the same"):
        study(square, shard=(0, 2), checkpoint=path)


def test_a_simulations_sources_are_compared_cell_by_cell():
    line, square, same_line = (lambda x: x), (lambda x: x**2), (lambda x: x)

    def shard(number, last):
        source, grid = sl.Simulated(line, DESIGN, 0.0), {"truth": [line, square, last]}
        return sl.simulate(lambda key, x, y, w: {"y": y[0]}, source, grid=grid, replicates=128, shard=(number, 2))

    first = shard(0, line)
    np.testing.assert_allclose(sl.merge([first, shard(1, same_line)]).mean["y"], [-1, 1, -1])
    with pytest.raises(ValueError, match=r"source\.truth is not the same"):
        sl.merge([first, shard(1, square)])


def test_a_fit_with_a_users_function_can_be_pickled():
    fit = sl.fit(sl.LinearRegression(scaled), [0, 1], [1, 3])
    assert pickle.loads(pickle.dumps(fit)).predict([2]) == pytest.approx(5)


@pytest.mark.slow
def test_an_unchanged_function_compiles_nothing_the_second_time(compilations):
    log, model = [], sl.LinearRegression(scaled, l2=0.1)
    source = sl.Simulated(lambda x: (log.append(x), x[:, 0])[1], DESIGN, noise_sd=1.0)

    def everything():
        sl.bias_variance(model, source, replicates=64)
        sl.fit(model, X, Y).predict(X)
        sl.cross_validate(model, X, Y)
        sl.bayes_error(source)
        sl.replay(source, 1)

    everything()
    compilations.clear()
    everything()
    assert not compilations


def projected(pca, replicates=64, **options):
    model = sl.LinearRegression(lambda x: x @ pca.components_.T, l2=0.1)
    return sl.bias_variance(model, sl.Resampled(X, Y), replicates=replicates, **options)


@pytest.mark.slow
def test_a_checkpoint_refuses_another_basis_and_accepts_another_machines_rounding(tmp_path):
    pca, path = PCA(1).fit(X), tmp_path / "run.npz"
    projected(pca, checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=r"model\.basis is not the same"):
        projected(PCA(1).fit(X[:10]), 128, checkpoint=path)
    assert path.read_bytes() == before
    pca.components_ = np.nextafter(pca.components_, 2)
    assert projected(pca, 128, checkpoint=path).replicates == 128


@pytest.mark.slow
def test_across_versions_of_jax_the_outputs_decide(tmp_path):
    projected(pca := PCA(1).fit(X), checkpoint=(path := tmp_path / "run.npz"))
    with np.load(path) as file:
        entries = dict(file)
    header = json.loads(entries["header"].item())
    header["libraries"]["jax"] = "0.1.0"
    header["content"]["fields"]["identity"]["fields"]["functions"]["tuple"][0]["fields"]["digest"] = "another"
    np.savez(path, **entries | {"header": json.dumps(header)})
    sl.load(path).save(path)  # this must not make it seem to be of this version
    with pytest.raises(ValueError, match=r"model\.basis is not the same"):
        projected(PCA(1).fit(X[:10]), 128, checkpoint=path)
    with pytest.warns(UserWarning, match=r"model\.basis could be only partly checked"):
        assert projected(pca, 128, checkpoint=path).replicates == 128


@pytest.mark.slow
def test_shards_merge_whatever_else_their_arguments_hold(tmp_path):
    def shard(args):
        source = sl.Simulated(lambda x: args.slope * x[:, 0], DESIGN, noise_sd=0.0)
        study = sl.bias_variance(Constant(), source, replicates=128, shard=(args.shard, 2))
        study.save(path := tmp_path / f"{args.slope}-{args.shard}.npz")
        return path

    first, second, other = (shard(argparse.Namespace(slope=s, shard=i)) for s, i in [(2.0, 0), (2.0, 1), (3.0, 1)])
    merged = sl.merge([first, second])
    assert (merged.replicates, merged.bias2) == (128, pytest.approx(4))
    with pytest.raises(ValueError, match=r"source\.truth is not the same"):
        sl.merge([first, other])


@pytest.mark.slow
def test_a_function_within_an_estimator_is_known_by_its_outputs():
    def shard(number, power):
        model = make_pipeline(FunctionTransformer(lambda x: x**power), LinearRegression())
        return sl.bias_variance(model, sl.Resampled(X, Y), replicates=66, shard=(number, 2))

    first = shard(0, 2)
    assert sl.merge([first, shard(1, 2)]).replicates == 66
    with pytest.raises(ValueError, match=r"model \(Pipeline\) is not the same"):
        sl.merge([first, shard(1, 3)])


class Guess(Constant):
    def train(self, key, x, y, weights):
        return np.random.normal(), None

    def apply(self, params, x):
        return jnp.full(len(x), params)


class Frozen(sl.Source):
    def sample(self, input_key, label_key):
        return DESIGN, RNG.normal(size=2), None

    def test_set(self, key):
        return sl.TestSet(DESIGN, np.zeros(2), 1.0)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: sl.bias_variance(Guess(), sl.Resampled(X, Y)), "Guess"),
        (lambda: sl.cross_validate(Guess(), X, Y), "Guess"),
        (lambda: sl.fit(Guess(), X, Y), "Guess"),
        (lambda: sl.bias_variance(Constant(), Frozen()), "Frozen"),
        (lambda: sl.bias_variance(Constant(), sl.Simulated(lambda x: x + random.random(), DESIGN, 1.0)), "truth"),
        (lambda: sl.simulate(lambda key, x, y, w: {"y": y[RNG.permutation(20)]}, sl.Resampled(X, Y)), "statistic"),
    ],
)
def test_random_numbers_that_do_not_come_from_the_key_are_refused(call, named):
    with pytest.raises(ValueError, match=f"{named}.*Draw from the key"):
        call()
