"""Ridge regression and its bias and variance by scikit-learn and NumPy, to hold jaxsl against."""

import itertools

import numpy as np
import scipy.linalg
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.preprocessing import StandardScaler

import jaxsl as sl

FLAGS = ("intercept", "penalize_intercept", "standardize")
OPTIONS = [dict(zip(FLAGS, flags, strict=True)) for flags in itertools.product([True, False], repeat=3)]
DISTINCT = [options for options in OPTIONS if options["intercept"] or not options["penalize_intercept"]]


def name_of(options):
    return "+".join(flag for flag in FLAGS if options[flag]) or "bare"


def ridge(columns, y, weights=None, l2=0.0, intercept=True, penalize_intercept=False, standardize=False):
    """`(coef, intercept)` by scikit-learn: the solution of least norm where there are several."""
    p, free_level = columns.shape[1], intercept and not penalize_intercept
    if p == 0 and (free_level or not intercept):
        return np.zeros(0), np.average(y, weights=weights) * intercept
    scale = StandardScaler(with_mean=False).fit(columns, sample_weight=weights).scale_ if standardize and p else 1.0
    design = columns / scale
    if intercept and penalize_intercept:
        design = np.column_stack([design, np.ones(len(y))])
    if l2 == 0:
        peer = LinearRegression(fit_intercept=free_level, tol=1e-11).fit(design, y, weights)
        return peer.coef_[:p] / scale, peer.intercept_ + peer.coef_[p:].sum()
    # The solution lies in the span of the rows. Fitting there keeps a tiny l2 from magnifying rounding outside it.
    centre = np.average(design, axis=0, weights=weights) * free_level
    span = scipy.linalg.orth((design - centre)[slice(None) if weights is None else weights > 0].T, rcond=1e-11)
    peer = Ridge(l2, fit_intercept=free_level, solver="svd").fit(design @ span, y, weights)
    theta = span @ peer.coef_
    return theta[:p] / scale, peer.intercept_ + theta[p:].sum()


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
