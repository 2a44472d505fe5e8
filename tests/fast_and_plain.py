"""Compares a fast path with the model's own `train`, which an empty subclass gets."""

import dataclasses
import functools

import numpy as np
from numpy.testing import assert_allclose

import jaxsl as sl


@functools.cache
def _subclass(cls):
    return type(f"Plain{cls.__name__}", (cls,), {})


def plain(model):
    names = [field.name for field in dataclasses.fields(model) if field.init]
    return _subclass(type(model))(**{name: getattr(model, name) for name in names})


def assert_studies_agree(fitter, model, source, grid, share=1.0, **options):
    """`fitter` must have fitted at least this share of the training sets."""
    fast, slow = (sl.bias_variance(m, source, grid=grid, replicates=64, **options) for m in (model, plain(model)))
    assert set(slow.fitted_by) == {"plain"}
    assert fast.fitted_by.get(fitter, 0) >= share * sum(fast.fitted_by.values())
    assert_allclose(fast.pointwise.variance, slow.pointwise.variance, rtol=1e-7, atol=1e-11)
    assert_allclose([fast.error, fast.train_error], [slow.error, slow.train_error], rtol=1e-7, atol=1e-11)
    assert all(np.array_equal(fast.counts[status], slow.counts[status]) for status in fast.counts)
    return fast


def assert_folds_agree(fitter, model, X, y, grid, **options):
    fast, slow = (sl.cross_validate(m, X, y, grid=grid, **options) for m in (model, plain(model)))
    assert (set(fast.fitted_by), set(slow.fitted_by)) == ({fitter}, {"plain"})
    assert_allclose(fast.fold_errors, slow.fold_errors, rtol=1e-7, atol=1e-11)
    assert_allclose(fast.train_error, slow.train_error, rtol=1e-7, atol=1e-11)
    return fast


def awkward_table(n, d):
    """`x`, `y` and weights, with tied values, a repeated row, a repeated and a constant column, and weights of 0."""
    rng = np.random.default_rng(n + d)
    x = rng.normal(size=(n, d))
    x[:, 1:3] = x[:, 1:3].round()
    x[:, -1], x[:, -2] = x[:, 0], 0.1
    x[1] = x[0]
    return x, x[:, 0] - x[:, 1] + rng.normal(size=n), np.arange(1, n + 1) % 4
