"""The coefficients of a fitted scikit-learn estimator, checked against its predictions.

`coef_` and `intercept_` have no fixed meaning: `PLSRegression`'s are for centred inputs, and `SVC`'s are for pairs of
classes.
"""

from typing import Any

import numpy as np

from jaxsl.learners.sklearn.fitting import Fitted


def linear_coefficients(fitted: Fitted, X: Any) -> dict[str, np.ndarray]:
    """`coef` and `intercept`, if `X @ coef + intercept` can give `predict` on these rows. Otherwise empty."""
    is_pipeline = hasattr(fitted.estimator, "steps")
    last = fitted.estimator[-1] if is_pipeline else fitted.estimator
    if not isinstance(coef := getattr(last, "coef_", None), np.ndarray) or coef.ndim not in (1, 2):
        return {}
    for _, step in fitted.estimator.steps[:-1] if is_pipeline else ():
        X = step.transform(X) if hasattr(step, "transform") else X  # a step may be "passthrough"
    try:
        columns = X if hasattr(X, "toarray") else np.asarray(X, float)
        intercept = np.asarray(getattr(last, "intercept_", 0.0), float)
        scores = columns @ np.atleast_2d(coef).T + intercept.reshape(1, -1)
    except (TypeError, ValueError):  # they multiply something else than these columns
        return {}
    # Rounding grows with the terms of the sum, however small the sum is.
    largest = (abs(columns) @ np.abs(np.atleast_2d(coef)).T).max() + np.abs(intercept).max()
    rounding = largest * (1e-5 if coef.dtype == np.float32 else 1e-7)

    if hasattr(last, "classes_"):
        offset = 0.0 if _give_the_classes(scores, last, X, rounding) else None
    else:
        offset = _offset(scores, np.asarray(last.predict(X), float).reshape(len(scores), -1), rounding)
    if offset is None:
        return {}
    return {"coef": coef[0] if coef.shape[:-1] == (1,) else coef, "intercept": (intercept + offset).squeeze()}


def _offset(scores: np.ndarray, predictions: np.ndarray, rounding: float) -> float | None:
    """What must be added to a regressor's intercept, or `None` if no number will do. A log link counts."""
    if scores.shape != predictions.shape:
        return None
    errors = predictions - scores
    if np.abs(errors).max() <= rounding:
        return 0.0
    if (predictions > 0).all() and np.abs(np.log(predictions) - scores).max() <= rounding + 1e-6:
        return 0.0
    return float(errors.mean()) if np.ptp(errors) <= rounding else None


def _give_the_classes(scores: np.ndarray, classifier: Any, X: Any, rounding: float) -> bool:
    """Whether they are its decision function, and the predicted class has the largest. One column means two classes."""
    if hasattr(classifier, "decision_function"):
        own = np.reshape(classifier.decision_function(X), (len(scores), -1))
        if own.shape != scores.shape or np.abs(own - scores).max() > rounding:
            return False
    by_class = np.hstack([0 * scores, scores]) if scores.shape[1] == 1 else scores
    predicted = np.reshape(classifier.predict(X), (-1, 1)) == np.asarray(classifier.classes_)[None]
    return predicted.shape == by_class.shape and bool((by_class[predicted] >= by_class.max(axis=1) - rounding).all())
