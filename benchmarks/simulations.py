"""Workloads on the sine."""

from functools import partial
from typing import Any

import jax
import numpy as np
import optax

import jaxsl as sl
from benchmarks import peers
from benchmarks.workload import Answer, Peer, Work, Workload


def study(model: Any, source: Any, grid: Any, count: int, **options: Any) -> Any:
    return sl.bias_variance(model, source, grid=grid, replicates=count, progress=False, **options)


def _on_sine(predict: Any, chunk: int, n_test: int, count: int) -> Answer:
    return peers.batched(predict, chunk, count, np.sin(2 * np.pi * peers.midpoints(n_test)), peers.NOISE_SD**2)


def sweep() -> Workload:
    """Sine, n = 30, degrees 0 to 9, 100 test points."""
    n, q, n_test = 30, 10, 100
    model, source, grid = (
        sl.LinearRegression(sl.Polynomial(1)),
        sl.problems.sine(n, n_test=n_test),
        {"degree": range(q)},
    )

    def scikit_learn(x: np.ndarray, y: np.ndarray, x_test: np.ndarray) -> list[np.ndarray]:
        from sklearn.linear_model import LinearRegression
        from sklearn.preprocessing import PolynomialFeatures

        train, test = (PolynomialFeatures(q - 1).fit_transform(2 * points[:, None] - 1) for points in (x, x_test))
        line = LinearRegression(fit_intercept=False, tol=1e-16)
        return [line.fit(train[:, :width], y).predict(test[:, :width]) for width in range(1, q + 1)]

    def numpy(rng: np.random.Generator, sets: int) -> np.ndarray:
        x, y = peers.sine_data(rng, sets, n)
        columns = np.polynomial.polynomial.polyvander(2 * x - 1, q)
        columns[..., -1] = y
        r = np.linalg.qr(columns, mode="r")
        coef = np.cumsum(np.linalg.inv(r[:, :q, :q]) * r[:, None, :q, q], axis=2).mT
        return (coef.reshape(-1, q) @ test_columns.T).reshape(sets, q, n_test)

    test_columns = np.vander(2 * peers.midpoints(n_test) - 1, q, increasing=True)
    rivals = [
        Peer("scikit-learn loop", "sklearn", partial(peers.sine_loop, scikit_learn, n, n_test), 200, 2000),
        Peer("batched NumPy", "threadpoolctl", partial(_on_sine, numpy, 500, n_test), 100_000, 2),
        peers.numba_loop("sweep", n, q, n_test, count=400_000, target=None),
    ]
    if jax.default_backend() == "gpu":
        rivals.append(Peer("batched PyTorch", "torch", partial(peers.torch_sweep, n, q, n_test), 2**22, 5))
    work = Work(2 * n * q**2 + q**3, random_words=2 * n, functions=2 * n)
    return Workload(partial(study, model, source, grid), 400_000, work, rivals)


def path() -> Workload:
    """Sine, n = 25, 24 Gaussian bumps, 30 penalties, 200 test points."""
    n, p, n_test, l2 = 25, 24, 200, np.logspace(-2, 1, 30)
    width = 1.2 / p
    test_columns = peers.bumps(peers.midpoints(n_test), p, width)

    def scikit_learn(x: np.ndarray, y: np.ndarray, _: np.ndarray) -> list[np.ndarray]:
        from sklearn.linear_model import Ridge

        columns = peers.bumps(x, p, width)
        return [Ridge(alpha).fit(columns, y).predict(test_columns) for alpha in l2]

    def numpy(rng: np.random.Generator, sets: int) -> np.ndarray:
        x, y = peers.sine_data(rng, sets, n)
        columns = peers.bumps(x, p, width)
        centre = columns.mean(axis=1, keepdims=True)
        columns -= centre
        values, vectors = np.linalg.eigh(columns.mT @ columns)
        coef = (y[:, None] @ columns @ vectors / (values[:, None] + l2[:, None])) @ vectors.mT
        coef = np.concatenate([coef, y.mean(axis=1)[:, None, None] - coef @ centre.mT], axis=2)
        return (coef.reshape(-1, p + 1) @ np.vstack([test_columns.T, np.ones(n_test)])).reshape(sets, len(l2), n_test)

    model = sl.LinearRegression(sl.GaussianBumps(p, width, 0, 1))
    rivals = [
        Peer("scikit-learn loop", "sklearn", partial(peers.sine_loop, scikit_learn, n, n_test), 100, 500),
        Peer("batched NumPy with eigh", "threadpoolctl", partial(_on_sine, numpy, 100, n_test), 20_000, 2),
    ]
    side = min(n, p)
    work = Work(n * p * side + 3 * side**3 + len(l2) * 3 * p * side, random_words=2 * n, functions=n * (p + 2))
    return Workload(partial(study, model, sl.problems.sine(n, n_test=n_test), {"l2": l2}), 40_000, work, rivals)


def bumps() -> Workload:
    """Sine, n = 100, 20 wide Gaussian bumps, 30 penalties: a path that is too ill-conditioned for float32."""
    n, p, l2 = 100, 20, np.logspace(-2, 1, 30)
    run = partial(study, sl.LinearRegression(sl.GaussianBumps(p, 2 / p)), sl.problems.sine(n, n_test=200), {"l2": l2})
    work = Work(n * p**2 + 3 * p**3 + len(l2) * 3 * p**2, random_words=2 * n, functions=n * (p + 2))
    return Workload(run, 40_000, work, peers=[])


def mlp() -> Workload:
    """Sine, n = 50, 32 tanh units, 500 full-batch Adam steps."""
    n, d, hidden, steps, n_test = 50, 1, 32, 500, 200
    source = sl.problems.sine(n, n_test=n_test)

    def scikit_learn(x: np.ndarray, y: np.ndarray, x_test: np.ndarray) -> np.ndarray:
        from sklearn.neural_network import MLPRegressor

        options = {"alpha": 0, "batch_size": n, "shuffle": False, "learning_rate_init": 0.01, "n_iter_no_change": steps}
        network = MLPRegressor(hidden_layer_sizes=hidden, activation="tanh", max_iter=steps, **options)
        return network.set_params(random_state=int(x[0] * 2**31)).fit(x[:, None], y).predict(x_test[:, None])

    model = sl.MLP(hidden, solver=sl.GradientDescent(0.01, tol=None, max_steps=steps, optimizer=optax.adam))
    device, batch = ("cuda", 2**15) if jax.default_backend() == "gpu" else ("cpu", 256)
    rivals = [
        Peer("MLPRegressor loop", "sklearn", partial(peers.sine_loop, scikit_learn, n, n_test), 30, 60),
        Peer("torch.func", "torch", partial(peers.torch_networks, n, hidden, steps, 0.01, n_test, device), batch, 1),
    ]
    units = steps * n * hidden
    return Workload(partial(study, model, source, None), 1024, Work(units * (4 * d + 9), functions=units), rivals)
