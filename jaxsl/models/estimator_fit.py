"""One fit of a scikit-learn estimator. joblib's workers import this module, so it must not import JAX."""

import warnings
from typing import Any

import numpy as np


def seeded_parameters(estimator: Any) -> list[str]:
    return sorted(name for name in estimator.get_params() if name.rpartition("__")[2] == "random_state")


def _weight_arguments(estimator: Any) -> list[str]:
    """The arguments of `fit` that take weights: in a pipeline, one for each step that has them."""
    from sklearn.pipeline import Pipeline
    from sklearn.utils.validation import has_fit_parameter

    if not isinstance(estimator, Pipeline):
        return ["sample_weight"] * has_fit_parameter(estimator, "sample_weight")
    if not _weight_arguments(estimator.steps[-1][1]):
        return []
    return [f"{name}__{argument}" for name, step in estimator.steps for argument in _weight_arguments(step)]


def fit_and_predict(
    estimator: Any,
    seed: np.ndarray,
    data: tuple[np.ndarray, np.ndarray, np.ndarray],
    x_test: np.ndarray,
    classes: np.ndarray | None,
    probabilities: bool,
) -> tuple[np.ndarray, bool]:
    """What `apply` would give for the training rows and then the test points, and whether the fit converged."""
    from sklearn.base import clone
    from sklearn.exceptions import ConvergenceWarning

    x, y, weights = data
    points, arguments = np.concatenate([x, x_test]), {}
    if (weights != 1).any() and not (arguments := dict.fromkeys(_weight_arguments(estimator), weights)):
        raise ValueError(f"{type(estimator).__name__}.fit takes no sample_weight. Leave the source's weights out.")
    if classes is not None and len(present := np.unique(y[weights > 0])) == 1:  # many estimators refuse one class
        return _by_class(np.ones((len(points), 1)), classes[present], classes), True

    names = seeded_parameters(estimator)
    states = np.random.SeedSequence(seed.tolist()).generate_state(len(names)) >> 1
    fitted: Any = clone(estimator)
    fitted.set_params(**dict(zip(names, states.tolist(), strict=True)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConvergenceWarning)
        fitted.fit(x.copy(), y.copy() if classes is None else classes[y], **arguments)
    others = [one for one in caught if not issubclass(one.category, ConvergenceWarning)]
    for one in others:
        warnings.showwarning(one.message, one.category, one.filename, one.lineno)

    if classes is None:
        output = np.asarray(fitted.predict(points), float).reshape(len(points))
    elif probabilities:
        output = _by_class(fitted.predict_proba(points), fitted.classes_, classes)
    else:
        output = np.where(np.reshape(fitted.predict(points), (-1, 1)) == classes[None], 0, -np.inf)
    return output, len(others) == len(caught)


def _by_class(proba: np.ndarray, known: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Log-probabilities with a column for every class, also those that the training set lacked."""
    with np.errstate(divide="ignore"):
        return np.log(proba @ (known[:, None] == classes[None]).astype(float))
