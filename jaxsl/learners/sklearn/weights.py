"""Brings weights to every part of a scikit-learn estimator that learns from the rows, or refuses the estimator.

joblib's workers import this module, so it must not import JAX.
"""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxsl.learners.sklearn.parts import children, is_estimator, own_parts


def fit_weighted(copy: Any, original: Any, x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> None:
    """Fit a clone of `original` with weights, or raise if a part of it would ignore them."""
    from sklearn import config_context, get_config
    from sklearn.exceptions import UnsetMetadataPassedError

    _check_takes_weights(copy, equal_weights=np.ptp(weights) == 0, is_outermost=True)
    parts = list(filter(is_estimator, own_parts(copy, original)))
    has_requests = get_config()["enable_metadata_routing"] and any("_metadata_request" in vars(p) for p in parts)
    # Some estimators that take weights cannot be routed to, so routing is only for where it is needed.
    if not has_requests and (arguments := _weight_arguments(copy)) is not None:
        with config_context(enable_metadata_routing=False):
            copy.fit(x, y, **dict.fromkeys(arguments, weights))
        return
    with config_context(enable_metadata_routing=True):
        for part in parts:
            _request_weights(part)
        try:
            copy.fit(x, y, sample_weight=weights)
        except (NotImplementedError, UnsetMetadataPassedError) as error:
            raise _refusal(f"scikit-learn cannot bring them to every part of this {_name(copy)}") from error


def _refusal(cause: str) -> ValueError:
    return ValueError(
        f"The rows have weights, but {cause}. Replace that part: jaxsl's own steps, such as Impute, Standardize and "
        "PCA, take weights, and can come before an estimator in jaxsl.Pipeline. Or leave the weights out."
    )


def _name(thing: Any) -> str:
    return getattr(thing, "__name__", type(thing).__name__)


def _takes_weights(function: Any) -> bool:
    return "sample_weight" in inspect.signature(function).parameters


def _inner(thing: Any) -> Iterator[Any]:
    """The nearest estimators within it, a search's candidates among them."""
    for child in children(thing):
        if is_estimator(child) and hasattr(child, "fit"):
            yield child
        else:
            yield from _inner(child)


def _weights_itself(estimator: Any) -> bool:
    """Whether `fit` answers for all of its parts. Boosting, say, resamples for a part that takes no weights."""
    from sklearn.calibration import CalibratedClassifierCV

    return _takes_weights(estimator.fit) and not isinstance(estimator, CalibratedClassifierCV)


def _needs_no_weights(estimator: Any) -> bool:
    """Whether it learns the same however often each row occurs: nothing, or which values there are."""
    from sklearn import feature_selection, frozen, impute, kernel_approximation, preprocessing, random_projection
    from sklearn.base import BaseEstimator
    from sklearn.utils import get_tags

    match estimator:
        case preprocessing.OneHotEncoder() | preprocessing.OrdinalEncoder():
            return estimator.min_frequency is None and estimator.max_categories is None
        case impute.SimpleImputer():
            return estimator.strategy == "constant"
        case feature_selection.VarianceThreshold():
            return estimator.threshold == 0
        case kernel_approximation.RBFSampler():
            return estimator.gamma != "scale"
        case random_projection.BaseRandomProjection():
            return estimator.n_components != "auto"
        case preprocessing.MinMaxScaler() | preprocessing.MaxAbsScaler() | preprocessing.PolynomialFeatures():
            return True
        case impute.MissingIndicator() | frozen.FrozenEstimator():
            return True
    # A user's `fit` that only returns `self` uses no name: it sets no attribute, and calls nothing.
    only_returns = getattr(getattr(estimator.fit, "__code__", None), "co_names", None) == ()
    return only_returns or (isinstance(estimator, BaseEstimator) and not get_tags(estimator).requires_fit)


def _check_takes_weights(estimator: Any, equal_weights: bool, is_outermost: bool = False) -> None:
    """Routing is content if any one part takes the weights, but all must. Equal weights matter only to a predictor."""
    from sklearn.base import BaseEstimator
    from sklearn.calibration import CalibratedClassifierCV
    from sklearn.compose import TransformedTargetRegressor
    from sklearn.impute._base import _BaseImputer

    if _needs_no_weights(estimator):
        return
    if not equal_weights:
        _check_scoring(estimator)
    if _weights_itself(estimator):
        return
    inner = list(_inner(estimator))
    if isinstance(estimator, TransformedTargetRegressor):
        if not (estimator.transformer is None or equal_weights or _needs_no_weights(estimator.transformer)):
            raise _refusal(f"TransformedTargetRegressor gives none to its {_name(estimator.transformer)}")
    elif not isinstance(estimator, CalibratedClassifierCV):
        arguments = inspect.signature(estimator.fit).parameters.values()
        routing = getattr(type(estimator), "get_metadata_routing", None)
        routes = routing not in (None, BaseEstimator.get_metadata_routing)
        passes_on = any(one.kind is one.VAR_KEYWORD for one in arguments) and (routes or is_outermost)
        # An imputer that holds a regressor starts from unweighted means.
        is_wrapper = (inner or hasattr(estimator, "transformers")) and not isinstance(estimator, _BaseImputer)
        if not (is_wrapper and passes_on) and (hasattr(estimator, "predict") or not equal_weights):
            raise _refusal(f"{_name(estimator)}.fit takes no sample_weight")
    for part in inner:
        _check_takes_weights(part, equal_weights)


def _check_scoring(estimator: Any) -> None:
    from sklearn.metrics import get_scorer

    if (scoring := _scoring(estimator)) is None:
        return
    for one in children(scoring) or [scoring]:
        # A scorer by name or from make_scorer wraps a metric. It is the metric that must take the weights.
        scorer = get_scorer(one)
        if not _takes_weights(getattr(scorer, "_score_func", scorer)):
            raise _refusal(f"the scoring of {_name(estimator)} takes no sample_weight")


def _scoring(estimator: Any) -> Any:
    """Its scorer or scorers, or `None` if it has its own way to score, as boosting's `"loss"` is."""
    from sklearn.metrics import get_scorer_names

    scoring = estimator.get_params(deep=False).get("scoring") if is_estimator(estimator) else None
    if isinstance(scoring, str):
        return scoring if scoring in get_scorer_names() else None
    return sorted(scoring) if isinstance(scoring, set) else scoring


def _weight_arguments(estimator: Any) -> list[str] | None:
    """The arguments of `fit` that bring weights to all its parts without routing, or `None` if there are no such."""
    from sklearn.calibration import CalibratedClassifierCV
    from sklearn.compose import ColumnTransformer, TransformedTargetRegressor
    from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
    from sklearn.pipeline import FeatureUnion, Pipeline

    if not hasattr(estimator, "fit") or _needs_no_weights(estimator):  # a step may be "passthrough"
        return []
    if _weights_itself(estimator):
        return ["sample_weight"]
    if isinstance(estimator, TransformedTargetRegressor):
        return ["sample_weight"] if estimator.regressor is None else _weight_arguments(estimator.regressor)
    if isinstance(estimator, Pipeline):
        by_step = {name: _weight_arguments(step) for name, step in estimator.steps}
        if None in by_step.values():
            return None
        return [f"{name}__{argument}" for name, arguments in by_step.items() for argument in arguments or ()]
    by_part = [_weight_arguments(part) for part in _inner(estimator)]
    if isinstance(estimator, GridSearchCV | RandomizedSearchCV | CalibratedClassifierCV):
        # Their scores are weighted only under this name.
        return ["sample_weight"] if all(arguments == ["sample_weight"] for arguments in by_part) else None
    learns_nothing_itself = isinstance(estimator, ColumnTransformer | FeatureUnion) or not by_part
    return [] if learns_nothing_itself and all(arguments == [] for arguments in by_part) else None


def _request_weights(part: Any) -> None:
    from sklearn.base import is_classifier
    from sklearn.feature_selection import RFECV

    if isinstance(part, RFECV) and part.scoring is None:  # it would make this scorer itself, with no request
        part.set_params(scoring="accuracy" if is_classifier(part) else "r2")
    for method in "fit", "score":
        _request(part, method)
    if (scoring := _scoring(part)) is not None:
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
    if isinstance(scoring, list | tuple):
        return {name: _weighted_scoring(name) for name in scoring}
    if not hasattr(scorer := get_scorer(scoring), "set_score_request"):
        raise _refusal(f"scikit-learn cannot route them to the scoring {_name(scorer)}, which is not from make_scorer")
    return _request(scorer, "score")
