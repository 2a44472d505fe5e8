import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsl as sl
from jaxsl.base.fitter import FAST_PATHS

TERMS = "bias2", "variance", "error", "train_error"


def wave(x):
    return jnp.sin(3 * x[:, 0])


def growing(x):
    return 0.2 + x[:, 0]


def uniform(key, n):
    return jax.random.uniform(key, (n, 1))


class Mean(sl.Model):
    linear_in_y = True

    def train(self, key, x, y, weights):
        return weights @ y / weights.sum(), None

    def apply(self, params, x):
        return jnp.full(len(x), params)


CUBIC = sl.LinearRegression(sl.Polynomial(3))
MODELS = [
    (CUBIC, {"degree": [1, 3]}),
    (CUBIC, {"degree": [1, 3], "l2": [0.0, 0.1]}),
    (sl.LinearRegression(sl.Polynomial(2), standardize=True), {"l2": [2.0]}),
    (sl.NearestNeighbors(), {"k": [1, 4]}),
    (sl.KernelRidge(0.3), {"l2": [0.1, 0.3, 1.0]}),
    (sl.Pipeline(sl.Standardize(), sl.KernelRidge()), {"l2": [0.1]}),
]


@pytest.mark.slow
@pytest.mark.parametrize("noise_sd", [0.4, growing])
@pytest.mark.parametrize(("model", "grid"), MODELS)
def test_a_fixed_design_gives_the_exact_study(model, grid, noise_sd):
    source = sl.Simulated(wave, np.linspace(0, 1, 15) ** 2, noise_sd, x_test=np.linspace(0.01, 0.98, 30))
    study = sl.bias_variance(model, source, grid=grid, replicates=5, integrate_noise=True)
    exact = sl.exact_bias_variance(model, source, grid=grid)
    for name in TERMS:
        np.testing.assert_allclose(getattr(study, name), getattr(exact, name), rtol=1e-7, atol=1e-12, err_msg=name)
    np.testing.assert_allclose(study.pointwise.variance, exact.pointwise.variance, rtol=1e-7)
    assert (study.stderr.variance < 1e-12).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "grid"), [*MODELS[::3], (CUBIC, {"n_train": [30, 60]}), (sl.Bagging(sl.NearestNeighbors(2), 3), None)]
)
def test_integrating_agrees_with_sampling_and_is_more_precise(model, grid):
    source = sl.Simulated(wave, uniform, growing, n_train=40, n_test=30)
    sampled, integrated = (
        sl.bias_variance(model, source, grid=grid, replicates=2000, integrate_noise=flag) for flag in (False, True)
    )
    for name in TERMS:
        gap, spreads = getattr(sampled, name) - getattr(integrated, name), (sampled.stderr, integrated.stderr)
        assert (np.abs(gap) < 4 * np.hypot(*(getattr(stderr, name) for stderr in spreads))).all(), name
    assert (integrated.stderr.variance < sampled.stderr.variance).all()


@pytest.mark.slow
@pytest.mark.parametrize(("model", "grid"), MODELS[:2] + MODELS[3:5])
def test_fast_paths_give_the_plain_answer(model, grid, monkeypatch):
    def run():
        return sl.bias_variance(model, sl.problems.sine(30), grid=grid, replicates=70, integrate_noise=True)

    fast = run()
    monkeypatch.delitem(FAST_PATHS, type(model))
    plain = run()
    assert "plain" not in fast.fitted_by
    assert list(plain.fitted_by) == ["plain"]
    for name in TERMS:
        np.testing.assert_allclose(getattr(fast, name), getattr(plain, name), rtol=1e-7)
        np.testing.assert_allclose(getattr(fast.stderr, name), getattr(plain.stderr, name), rtol=1e-6)


@pytest.mark.slow
def test_the_intervals_cover_the_variance_of_least_squares():
    n, d, seeds, points = 30, 3, 200, np.eye(3)
    source = sl.Simulated(lambda x: x[:, 0], lambda key, n: jax.random.normal(key, (n, d)), 2.0, n, x_test=points)
    model, exact = sl.LinearRegression(intercept=False), 4 / (n - d - 1)  # the mean of an inverse Wishart
    studies = [
        sl.bias_variance(model, source, replicates=256, seed=seed, integrate_noise=True) for seed in range(seeds)
    ]
    coverage = np.mean([abs(study.variance - exact) < 1.96 * study.stderr.variance for study in studies])
    assert abs(coverage - 0.95) < 3 * (0.95 * 0.05 / seeds) ** 0.5


def test_a_users_model_declares_it_and_is_checked():
    class Median(Mean):
        def train(self, key, x, y, weights):
            return jnp.median(y), None

    flat = sl.Simulated(lambda x: 0 * x[:, 0], uniform, 2.0, n_train=8)
    study = sl.bias_variance(Mean(), flat, replicates=4, integrate_noise=True)
    assert (study.variance, study.train_error) == pytest.approx((4 / 8, 4 * 7 / 8))
    with pytest.raises(ValueError, match="not the sum of its fits"):
        sl.bias_variance(Median(), flat, integrate_noise=True)


@pytest.mark.slow
def test_a_checkpoint_does_not_mix_the_two_ways(tmp_path):
    def run(replicates, **options):
        return sl.bias_variance(CUBIC, sl.problems.sine(40), replicates=replicates, **options)

    run(100, checkpoint=tmp_path / "run.npz", integrate_noise=True)
    with pytest.raises(ValueError, match="integrate_noise"):
        run(200, checkpoint=tmp_path / "run.npz")
    resumed = run(200, checkpoint=tmp_path / "run.npz", integrate_noise=True)
    assert resumed.variance == pytest.approx(run(200, integrate_noise=True).variance, rel=1e-10)
    assert len(resumed.plot_fits(count=3).axes) == 1


@pytest.mark.parametrize(
    ("model", "source", "message"),
    [
        (sl.Tree(), sl.problems.sine(), "Tree's are not"),
        (sl.LinearRegression(l1=1.0), sl.problems.sine(), "l1 chooses columns by y"),
        (sl.Tuned(CUBIC, {"l2": [0, 1]}), sl.problems.sine(), "chooses its settings by y"),
        (sl.LDA(), sl.problems.fish(), "classifier"),
        (CUBIC, sl.Resampled(np.arange(9.0), np.arange(9.0)), "Simulated"),
        (CUBIC, sl.problems.poisson(), "Simulated"),
    ],
)
def test_what_is_not_linear_or_not_simulated_is_refused(model, source, message):
    with pytest.raises(ValueError, match=message):
        sl.bias_variance(model, source, integrate_noise=True)


def test_a_source_that_draws_its_own_noise_is_refused():
    class Laplace(sl.Simulated):
        def draw_label_noise(self, key, n, dtype):
            return jax.random.laplace(key, (n,), dtype) / 2**0.5

    with pytest.raises(ValueError, match="in the usual way"):
        sl.bias_variance(sl.LinearRegression(), Laplace(wave, uniform, 1.0, 20), integrate_noise=True)
