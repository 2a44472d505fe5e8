"""The same studies without jaxsl, written as a practised user would."""

import importlib
import os
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from benchmarks.workload import Answer, Peer

NOISE_SD = 0.3


def midpoints(count: int) -> np.ndarray:
    return (np.arange(count) + 0.5) / count


def sine_data(rng: np.random.Generator, *shape: int) -> tuple[np.ndarray, np.ndarray]:
    x = rng.random(shape)
    return x, np.sin(2 * np.pi * x) + NOISE_SD * rng.standard_normal(shape)


def bumps(x: np.ndarray, count: int, width: float) -> np.ndarray:
    return np.exp(-0.5 * ((x[..., None] - np.linspace(0, 1, count)) / width) ** 2)


def terms(mean: Any, variance: Any, count: int, target: np.ndarray, noise: float) -> Answer:
    """From the mean and the variance (divisor `count`) at each test point."""
    error = ((mean - target) ** 2 + variance).mean(axis=-1) + noise
    return {"error": error, "variance": variance.mean(axis=-1) * count / (count - 1)}


def sine_loop(predict: Callable[[np.ndarray, np.ndarray, np.ndarray], Any], n: int, n_test: int, count: int) -> Answer:
    """A Python loop over training sets. `predict(x, y, x_test)` fits every cell."""
    rng, x_test = np.random.default_rng(0), midpoints(n_test)
    with warnings.catch_warnings(action="ignore"):  # MLPRegressor warns at its step limit
        predictions = np.array([predict(*sine_data(rng, n), x_test) for _ in range(count)])
    return terms(predictions.mean(axis=0), predictions.var(axis=0), count, np.sin(2 * np.pi * x_test), NOISE_SD**2)


def batched(
    predict: Callable[[np.random.Generator, int], np.ndarray], chunk: int, count: int, target: np.ndarray, noise: float
) -> Answer:
    """Chunks of training sets on one thread per core. `predict` gives `(sets, *cells, points)`."""
    from threadpoolctl import threadpool_limits

    def sums(seed: int) -> tuple[np.ndarray, np.ndarray]:
        errors = predict(np.random.default_rng(seed), chunk)
        errors -= target
        return errors.sum(axis=0), np.einsum("r...,r...->...", errors, errors)

    with threadpool_limits(1), ThreadPoolExecutor(os.cpu_count()) as pool:
        mean, squares = np.sum(list(pool.map(sums, range(count // chunk))), axis=0) / count
    return terms(mean + target, squares - mean**2, count, target, noise)


def mlxtend(estimator: Any, data: tuple[np.ndarray, ...], loss: str, count: int) -> Answer:
    from mlxtend.evaluate import bias_variance_decomp

    error, _, variance = bias_variance_decomp(estimator, *data, loss=loss, num_rounds=count, random_seed=0)
    spread = {"variance": variance * count / (count - 1)} if loss == "mse" else {"disagreement": variance}
    return {"error": error} | spread


def torch_sweep(n: int, width: int, n_test: int, count: int, device: str = "cuda", chunk: int = 2**16) -> Answer:
    """Polynomials of every degree below `width`. Batched QR is slow on a GPU, so this uses Chebyshev columns."""
    import torch  # pyright: ignore[reportMissingImports]

    options = {"dtype": torch.float64, "device": device}
    orders, x_test = torch.arange(width, **options), torch.as_tensor(midpoints(n_test), **options)
    identity, target = torch.eye(width, **options), torch.sin(2 * torch.pi * x_test)

    def columns(x: Any) -> Any:
        return torch.cos(torch.acos(2 * x - 1)[..., None] * orders)

    sums, products = torch.zeros(width, width, **options), torch.zeros(width, width, width, **options)
    for _ in range(count // chunk):
        x = torch.rand(chunk, n, **options)
        y, design = torch.sin(2 * torch.pi * x) + NOISE_SD * torch.randn(chunk, n, **options), columns(x)
        inverse = torch.linalg.solve_triangular(torch.linalg.cholesky_ex(design.mT @ design)[0], identity, upper=False)
        coef = torch.cumsum(inverse * (inverse @ (design.mT @ y[..., None])), dim=1).transpose(0, 1)
        sums, products = sums + coef.sum(dim=1), products + coef.mT @ coef
    test = columns(x_test)
    mean = sums / count @ test.T
    variance = ((test @ (products / count)) * test).sum(dim=-1) - mean**2
    return terms(mean.cpu().numpy(), variance.cpu().numpy(), count, target.cpu().numpy(), NOISE_SD**2)


def torch_networks(n: int, hidden: int, steps: int, rate: float, n_test: int, device: str, count: int) -> Answer:
    """Networks of one tanh layer on the sine, trained side by side under `vmap` by full-batch Adam."""
    import torch  # pyright: ignore[reportMissingImports]

    def predict(params: list[Any], x: Any) -> Any:
        inner, inner_biases, outer, outer_bias = params
        return torch.tanh(x[:, None] * inner + inner_biases) @ outer + outer_bias

    gradients = torch.func.vmap(torch.func.grad(lambda params, x, y: ((predict(params, x) - y) ** 2).mean()))
    rng, bound, tensor = np.random.default_rng(0), (6 / (1 + hidden)) ** 0.5, partial(torch.tensor, device=device)
    x, y = map(tensor, sine_data(rng, count, n))
    params = [tensor(rng.uniform(-bound, bound, (count, width))) for width in (hidden, hidden, hidden, 1)]
    adam = torch.optim.Adam(params, rate, fused=True)  # it treats each entry alone, so one serves all the networks
    for _ in range(steps):
        for param, gradient in zip(params, gradients(params, x, y), strict=True):
            param.grad = gradient.contiguous()
        adam.step()
    predictions = torch.func.vmap(predict, (0, None))(params, tensor(midpoints(n_test))).cpu().numpy()
    truth = np.sin(2 * np.pi * midpoints(n_test))
    return terms(predictions.mean(axis=0), predictions.var(axis=0), count, truth, NOISE_SD**2)


def numba_loop(name: str, *settings: Any, count: int, target: float | None) -> Peer:
    """The function of this name in `numba_loops.py`."""

    def run(count: int) -> Answer:
        return getattr(importlib.import_module("benchmarks.numba_loops"), name)(*settings, count)

    return Peer("Numba loop", "numba", run, count, target, by_cpu_time=True)
