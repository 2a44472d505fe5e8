"""Whole studies as compiled loops on one thread, as a researcher who knows Numba would write them.

They check no ranks, and give no training errors or standard errors. Import this only if Numba is installed.
"""

from typing import Any

import numba  # pyright: ignore[reportMissingImports]
import numpy as np
from numpy import ndarray

from benchmarks.peers import NOISE_SD, midpoints, terms
from benchmarks.workload import Answer

compiled: Any = numba.njit(fastmath=True, error_model="numpy")
_BEYOND = 1e300  # any input. Fast arithmetic assumes that nothing is infinite


def sweep(n: int, width: int, n_test: int, count: int) -> Answer:
    """Polynomials of every degree below `width`, on the sine."""
    sums, products = _coefficient_moments(np.random.default_rng(0), n, width, count)
    test = np.polynomial.chebyshev.chebvander(2 * midpoints(n_test) - 1, width - 1)
    mean = sums / count @ test.T
    variance = ((test @ products / count) * test).sum(axis=-1) - mean**2
    return terms(mean, variance, count, np.sin(2 * np.pi * midpoints(n_test)), NOISE_SD**2)


@compiled
def _coefficient_moments(rng: np.random.Generator, n: int, width: int, count: int) -> tuple[ndarray, ndarray]:
    """For each degree, the sums of the Chebyshev coefficients and of their products."""
    sums, products = np.zeros((width, width)), np.zeros((width, width, width))
    columns, y, totals = np.ones((2 * width - 1, n)), np.empty(n), np.empty(2 * width - 1)
    whitener, overlaps, coef = np.zeros((width, width)), np.empty(width), np.empty(width)
    gram, right = np.empty(width), np.empty(width)
    for _ in range(count):
        for i in range(n):
            x = rng.random()
            columns[1, i], y[i] = 2 * x - 1, np.sin(2 * np.pi * x) + NOISE_SD * rng.standard_normal()
        # T_a T_b = (T_(a+b) + T_(a-b)) / 2, so the columns' totals give the whole Gram matrix.
        for order in range(2, len(columns)):
            for i in range(n):
                columns[order, i] = 2 * columns[1, i] * columns[order - 1, i] - columns[order - 2, i]
        for order in range(len(columns)):
            totals[order] = columns[order].sum()

        # Each degree adds one orthonormal column, whose coefficients are a row of the whitener, to the fit before it.
        coef[:] = 0
        for degree in range(width):
            right[degree] = _dot(columns[degree], y, n)
            for a in range(degree + 1):
                gram[a] = (totals[degree + a] + totals[degree - a]) / 2
            for a in range(degree):
                overlaps[a] = _dot(whitener[a], gram, a + 1)
            whitener[degree, degree] = scale = 1 / np.sqrt(gram[degree] - _dot(overlaps, overlaps, degree))
            for a in range(degree):
                shared = 0.0
                for b in range(a, degree):
                    shared += overlaps[b] * whitener[b, a]
                whitener[degree, a] = -shared * scale
            along = _dot(whitener[degree], right, degree + 1)
            for a in range(degree + 1):
                coef[a] += along * whitener[degree, a]
                sums[degree, a] += coef[a]
                for b in range(a + 1):
                    products[degree, a, b] += coef[a] * coef[b]
    for a in range(width):
        for b in range(a):
            products[:, b, a] = products[:, a, b]
    return sums, products


@compiled
def _dot(first: ndarray, second: ndarray, length: int) -> float:
    total = 0.0
    for i in range(length):
        total += first[i] * second[i]
    return total


def sgd(data: tuple[ndarray, ...], rate: float, epochs: int, count: int) -> Answer:
    """Least squares by SGD on bootstraps, one row at a time."""
    X, y, X_test, y_test = data
    coef = _descend(np.random.default_rng(0), np.ascontiguousarray(X), y, rate, epochs, count)
    predictions = coef[:, 1:] @ X_test.T + coef[:, :1]
    return terms(predictions.mean(axis=0), predictions.var(axis=0), count, y_test, noise=0)


@compiled
def _descend(rng: np.random.Generator, X: ndarray, y: ndarray, rate: float, epochs: int, count: int) -> ndarray:
    """Each bootstrap's intercept and slopes."""
    n, d = X.shape
    coef, drawn = np.empty((count, d + 1)), np.empty(n, np.int64)
    for replicate in range(count):
        for i in range(n):
            drawn[i] = int(n * rng.random())
        intercept, slopes = 0.0, np.zeros(d)
        for _ in range(epochs):
            for left in range(n, 0, -1):
                # Taking a row from those left, and moving it behind them, shuffles as the epoch goes.
                place = int(left * rng.random())
                row = drawn[place]
                drawn[place], drawn[left - 1] = drawn[left - 1], row
                residual = y[row] - intercept
                for j in range(d):
                    residual -= slopes[j] * X[row, j]
                step = 2 * rate * residual
                intercept += step
                for j in range(d):
                    slopes[j] += step * X[row, j]
        coef[replicate, 0], coef[replicate, 1:] = intercept, slopes
    return coef


def depths(data: tuple[ndarray, ...], deepest: int, count: int) -> Answer:
    """Regression trees of every depth up to `deepest`, on bootstraps."""
    X, y, X_test, y_test = data
    order = np.ascontiguousarray(np.argsort(X, axis=0).T)
    predictions = _grow_trees(np.random.default_rng(0), X.T.copy(), y, order, X_test, deepest, count)
    return terms(predictions.mean(axis=0), predictions.var(axis=0), count, y_test, noise=0)


@compiled
def _grow_trees(
    rng: np.random.Generator, columns: ndarray, y: ndarray, order: ndarray, points: ndarray, deepest: int, count: int
) -> ndarray:
    """A bootstrap is a count for each row, so the columns are sorted once. Node `k` has children `2k` and `2k + 1`."""
    (d, n), n_nodes = columns.shape, 2 ** (deepest + 1)
    predictions, drawn = np.empty((count, deepest, len(points))), np.empty((d, n + 1), np.int64)
    for replicate in range(count):
        copies, n_drawn = np.zeros(n), 0
        for _ in range(n):
            copies[int(n * rng.random())] += 1
        for j in range(d):
            n_drawn = 0
            for row in order[j]:
                drawn[j, n_drawn] = row
                n_drawn += copies[row] > 0

        node_of, weighted = np.ones(n, np.int64), copies * y
        sizes, totals = np.zeros(n_nodes), np.zeros(n_nodes)
        split_column, threshold = np.zeros(n_nodes, np.int64), np.full(n_nodes, _BEYOND)  # at first all rows go left
        sizes[1], totals[1] = n, weighted.sum()
        for depth in range(deepest):
            # One pass over a sorted column tries its thresholds in every node of this depth.
            first, end = 2**depth, 2 ** (depth + 1)
            best, seen = np.full(end, 1e-9), np.empty((end, 3))
            means = totals[:end] / sizes[:end]
            for j in range(d):
                for node in range(first, end):  # its weight and centred total so far, and the last value
                    seen[node, 0], seen[node, 1], seen[node, 2] = 0, 0, _BEYOND
                for i in range(n_drawn):
                    row = drawn[j, i]
                    node, value = node_of[row], columns[j, row]
                    size, total, previous = seen[node, 0], seen[node, 1], seen[node, 2]
                    spread = size * (sizes[node] - size)
                    if total**2 > best[node] * spread and value > previous:
                        best[node], split_column[node], threshold[node] = total**2 / spread, j, (value + previous) / 2
                    seen[node, 0], seen[node, 2] = size + copies[row], value
                    seen[node, 1] = total + weighted[row] - copies[row] * means[node]
            for row in drawn[0, :n_drawn]:
                node = node_of[row]
                node_of[row] = child = 2 * node + (columns[split_column[node], row] > threshold[node])
                sizes[child] += copies[row]
                totals[child] += weighted[row]

        for i in range(len(points)):
            node = 1
            for depth in range(deepest):
                node = 2 * node + (points[i, split_column[node]] > threshold[node])
                predictions[replicate, depth, i] = totals[node] / sizes[node]
    return predictions
