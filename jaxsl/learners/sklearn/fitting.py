"""One fit of a scikit-learn estimator. joblib's workers import this module, so it must not import JAX."""

import copy
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxsl.learners.sklearn.parts import seeded_clone
from jaxsl.learners.sklearn.weights import fit_weighted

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


Wanted = Literal["votes", "best"]
"""`votes` are the classes that `predict` gives. `best` are the finest scores that the estimator has."""


class Fitted(NamedTuple):
    estimator: Any
    """Or the only class of a training set, since many estimators refuse one."""


def fit_one(
    estimator: Any, seed: np.ndarray, data: tuple[Any, ...], classes: np.ndarray | None, config: dict[str, Any]
) -> tuple[Fitted, bool]:
    """A fitted clone, and whether it converged."""
    with _own_process_state(seeds := np.random.SeedSequence(seed.tolist()), config):
        return _fitted(estimator, seeds, data, classes)


def fit_and_predict(
    estimator: Any,
    seed: np.ndarray,
    data: tuple[Any, ...],
    questions: Sequence[tuple[Any, Wanted]],
    classes: np.ndarray | None,
    config: dict[str, Any],
) -> tuple[list[np.ndarray], bool]:
    """For each question, what is wanted at its rows; and whether the fit converged."""
    with _own_process_state(seeds := np.random.SeedSequence(seed.tolist()), config):
        fitted, converged = _fitted(estimator, seeds, data, classes)
        return [outputs_of(fitted, X, classes, wanted) for X, wanted in questions], converged


def outputs_of(fitted: Fitted, X: Any, classes: np.ndarray | None, wanted: Wanted) -> np.ndarray:
    """Predictions, or log-probabilities."""
    estimator = fitted.estimator
    if classes is None:
        return np.asarray(estimator.predict(X), float).reshape(len(X))
    if isinstance(estimator, np.ndarray):
        return _by_class(np.ones((len(X), 1)), estimator, classes)
    if wanted == "best" and hasattr(estimator, "predict_proba"):
        return _by_class(estimator.predict_proba(X), estimator.classes_, classes)
    if wanted == "best" and len(classes) == 2 and hasattr(estimator, "decision_function"):
        sides = np.where(classes == estimator.classes_[1], 1, -1)
        return -np.logaddexp(0, -np.outer(estimator.decision_function(X), sides))  # they only rank the rows
    return np.where(np.reshape(estimator.predict(X), (-1, 1)) == classes[None], 0, -np.inf)


def _fitted(
    estimator: Any, seeds: np.random.SeedSequence, data: tuple[Any, ...], classes: np.ndarray | None
) -> tuple[Fitted, bool]:
    from sklearn.exceptions import ConvergenceWarning

    X, y, weights = data
    if classes is not None and len(present := np.unique(y)) == 1:
        return Fitted(classes[present]), True
    # An estimator may write to its inputs, which other fits share.
    X, y = copy.deepcopy(X), y.copy() if classes is None else classes[y]

    fitted = seeded_clone(estimator, seeds)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConvergenceWarning)
        try:
            if (weights != 1).any():
                fit_weighted(fitted, estimator, X, y, weights)
            else:
                fitted.fit(X, y)
        except Exception as error:
            if hasattr(X, "columns"):  # a frame's own error for `X[:, 0]` does not say what is wrong
                error.add_note("The estimator was given your data frame. If it needs an array, pass X.to_numpy().")
            raise
    # A ConvergenceWarning becomes the fit's status, and the other warnings go on to the user.
    others = [one for one in caught if not issubclass(one.category, ConvergenceWarning)]
    for one in others:
        warnings.showwarning(one.message, one.category, one.filename, one.lineno)
    return Fitted(fitted), len(others) == len(caught)


def _by_class(proba: np.ndarray, known: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Log-probabilities with a column for every class, also those that the training set lacked."""
    with np.errstate(divide="ignore"):
        return np.log(proba @ (known[:, None] == classes[None]).astype(float))
