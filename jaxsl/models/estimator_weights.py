"""Brings weights to every part of a scikit-learn estimator that can use them.

joblib's workers import this module, so it must not import JAX.
"""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxsl.models.estimator_parts import children, is_estimator, own_parts


def fit_weighted(copy: Any, original: Any, x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> None:
    """Fit a clone of `original` with weights, or raise if its predictions would ignore them."""
    from sklearn import config_context, get_config

    parts = list(filter(is_estimator, own_parts(copy, original)))
    has_requests = get_config()["enable_metadata_routing"] and any("_metadata_request" in vars(p) for p in parts)
    # Some estimators that take weights cannot be routed to, so routing is only for where it is needed.
    if not has_requests and (arguments := _weight_arguments(copy)):
        with config_context(enable_metadata_routing=False):
            copy.fit(x, y, **dict.fromkeys(arguments, weights))
        return
    _check_takes_weights(copy)
    with config_context(enable_metadata_routing=True):
        for part in parts:
            _request_weights(part)
        copy.fit(x, y, sample_weight=weights)


def _takes_weights(method: Any) -> bool:
    return "sample_weight" in inspect.signature(method).parameters


def _weight_arguments(estimator: Any) -> list[str]:
    """The arguments of `fit` that take weights without routing: in a pipeline, one for each step that has them."""
    from sklearn.compose import TransformedTargetRegressor
    from sklearn.linear_model import LinearRegression
    from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
    from sklearn.pipeline import Pipeline

    if isinstance(estimator, TransformedTargetRegressor):
        return _weight_arguments(LinearRegression() if estimator.regressor is None else estimator.regressor)
    if isinstance(estimator, GridSearchCV | RandomizedSearchCV):  # their scorers see weights only under this name
        return [name for name in _weight_arguments(estimator.estimator) if name == "sample_weight"]
    if not isinstance(estimator, Pipeline):
        return ["sample_weight"] if hasattr(estimator, "fit") and _takes_weights(estimator.fit) else []
    if not _weight_arguments(estimator.steps[-1][1]):
        return []
    return [f"{name}__{argument}" for name, step in estimator.steps for argument in _weight_arguments(step)]


def _check_takes_weights(estimator: Any) -> None:
    """Routing is content if a scaler or a scorer takes the weights, but it is the predictors that must."""
    if _takes_weights(estimator.fit):
        return
    inner = list(_predictors_in(estimator))
    passes_on = any(p.kind is p.VAR_KEYWORD for p in inspect.signature(estimator.fit).parameters.values())
    if not (inner and passes_on):
        raise ValueError(
            f"{type(estimator).__name__}.fit takes no sample_weight. Use an estimator that does, or leave the "
            "source's weights out."
        )
    for predictor in inner:
        _check_takes_weights(predictor)


def _predictors_in(thing: Any) -> Iterator[Any]:
    for child in children(thing):
        if not is_estimator(child):
            yield from _predictors_in(child)
        elif hasattr(child, "predict"):
            yield child


def _request_weights(part: Any) -> None:
    from sklearn.base import is_classifier
    from sklearn.feature_selection import RFECV

    if isinstance(part, RFECV) and part.scoring is None:  # it would make this scorer itself, with no request
        part.set_params(scoring="accuracy" if is_classifier(part) else "r2")
    for method in "fit", "score":
        _request(part, method)
    if (scoring := part.get_params(deep=False).get("scoring")) not in (None, "loss"):  # boosting's own loss
        part.set_params(scoring=_weighted_scoring(scoring))


def _request(part: Any, method: str) -> Any:
    """Ask for the weights if this method can use them, and the user has not said whether it should."""
    setter = getattr(part, f"set_{method}_request", None)
    # The public get_metadata_routing describes a wrapper's parts, and not the wrapper itself.
    if setter and getattr(part._get_metadata_request(), method).requests.get("sample_weight", False) is None:
        setter(sample_weight=True)
    return part


def _weighted_scoring(scoring: Any) -> Any:
    from sklearn.metrics import get_scorer

    if isinstance(scoring, Mapping):
        return {name: _weighted_scoring(one) for name, one in scoring.items()}
    if isinstance(scoring, list | tuple | set):
        return {name: _weighted_scoring(name) for name in scoring}
    return _request(get_scorer(scoring), "score")
