"""Ridge regression and its bias and variance in plain NumPy, to hold jaxsl against."""

import itertools

import numpy as np

import jaxsl as sl

FLAGS = ("intercept", "penalize_intercept", "standardize")
OPTIONS = [dict(zip(FLAGS, flags, strict=True)) for flags in itertools.product([True, False], repeat=3)]
DISTINCT = [options for options in OPTIONS if options["intercept"] or not options["penalize_intercept"]]


def name_of(options):
    return "+".join(flag for flag in FLAGS if options[flag]) or "bare"


def ridge(columns, y, weights=None, l2=0.0, intercept=True, penalize_intercept=False, standardize=False):
    """`(coef, intercept)` by the SVD: the solution of least norm where there are several."""
    weights = np.ones(len(y)) if weights is None else weights
    p, free_level = columns.shape[1], intercept and not penalize_intercept
    centre = np.average(columns, axis=0, weights=weights) if standardize or free_level else np.zeros(p)
    spread = np.sqrt(np.average((columns - centre) ** 2, axis=0, weights=weights)) if standardize else np.ones(p)
    level = np.average(y, weights=weights) if free_level else 0.0
    design = (columns - centre) / spread
    if intercept and penalize_intercept:
        design = np.column_stack([design, np.ones(len(y))])
    u, s, vt = np.linalg.svd(np.sqrt(weights)[:, None] * design, full_matrices=False)
    gain = np.divide(s, s**2 + l2, out=np.zeros_like(s), where=s > 1e-11 * s.max(initial=0))
    theta = vt.T @ (gain * (u.T @ (np.sqrt(weights) * (y - level))))
    coef = theta[:p] / spread
    return coef, level + theta[p:].sum() - centre @ coef


def ridge_predictions(columns, y, test_columns, weights=None, **options):
    coef, intercept = ridge(columns, y, weights, **options)
    return test_columns @ coef + intercept


def powers(x, degree):
    return np.reshape(x, (-1, 1)) ** np.arange(1, degree + 1)


def _whole_set(key, x, y, weights):
    return {"x": x, "y": y, "weights": weights}


def training_sets(source, replicates, seed=0):
    """The `x`, `y` and `weights` of every training set that a study with this seed sees."""
    values = sl.simulate(_whole_set, source, replicates=replicates, seed=seed, keep=True).values
    return values["x"], values["y"], values["weights"]


def decompose(predictions, target):
    """Unbiased squared bias, and variance, at each point. NaN marks a prediction that does not count."""
    variance = np.nanvar(predictions, axis=0, ddof=1)
    count = np.isfinite(predictions).sum(axis=0)
    return (np.nanmean(predictions, axis=0) - target) ** 2 - variance / count, variance
