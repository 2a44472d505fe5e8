"""One fit of a scikit-learn estimator. joblib's workers import this module, so it must not import JAX."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from jaxsl.models.estimator_parts import seeded_clone
from jaxsl.models.estimator_weights import fit_weighted

_one_fit_at_a_time = threading.RLock()


@contextmanager
def _own_process_state(seeds: np.random.SeedSequence, config: dict[str, Any]) -> Iterator[None]:
    """Seed NumPy's global generator for one fit, and give it the caller's scikit-learn settings.

    Threads share that generator and the warning filters, which scikit-learn itself changes as it fits. So fits in
    threads take turns, and only processes fit side by side.
    """
    from sklearn import config_context

    with _one_fit_at_a_time, config_context(**config):
        before = np.random.get_state(legacy=False)
        np.random.seed(seeds.spawn(1)[0].generate_state(1)[0])
        try:
            yield
        finally:
            np.random.set_state(before)


def fit_and_predict(
    estimator: Any,
    seed: np.ndarray,
    data: tuple[np.ndarray, np.ndarray, np.ndarray],
    x_test: np.ndarray,
    classes: np.ndarray | None,
    probabilities: bool,
    config: dict[str, Any],
) -> tuple[np.ndarray, bool]:
    """What `apply` would give for the training rows and then the test points, and whether the fit converged."""
    x, y, weights = data
    points, seeds = np.concatenate([x, x_test]), np.random.SeedSequence(seed.tolist())
    if classes is not None and len(present := np.unique(y[weights > 0])) == 1:  # many estimators refuse one class
        return _by_class(np.ones((len(points), 1)), classes[present], classes), True

    with _own_process_state(seeds, config):
        fitted, converged = _fit(estimator, seeds, x.copy(), y.copy() if classes is None else classes[y], weights)
        if classes is None:
            output = np.asarray(fitted.predict(points), float).reshape(len(points))
        elif probabilities:
            output = _by_class(fitted.predict_proba(points), fitted.classes_, classes)
        else:
            output = np.where(np.reshape(fitted.predict(points), (-1, 1)) == classes[None], 0, -np.inf)
    return output, converged


def _fit(
    estimator: Any, seeds: np.random.SeedSequence, x: np.ndarray, y: np.ndarray, weights: np.ndarray
) -> tuple[Any, bool]:
    from sklearn.exceptions import ConvergenceWarning

    fitted = seeded_clone(estimator, seeds)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConvergenceWarning)
        if (weights != 1).any():
            fit_weighted(fitted, estimator, x, y, weights)
        else:
            fitted.fit(x, y)
    others = [one for one in caught if not issubclass(one.category, ConvergenceWarning)]
    for one in others:
        warnings.showwarning(one.message, one.category, one.filename, one.lineno)
    return fitted, len(others) == len(caught)


def _by_class(proba: np.ndarray, known: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Log-probabilities with a column for every class, also those that the training set lacked."""
    with np.errstate(divide="ignore"):
        return np.log(proba @ (known[:, None] == classes[None]).astype(float))
