"""Finds the parts of a scikit-learn estimator, seeds them, and tells what they need of their rows.

joblib's workers import this module, so it must not import JAX.
"""

from collections.abc import Iterator, Mapping
from copy import copy as shallow_copy
from typing import Any

import numpy as np

_IMMUTABLE = type(None), bool, int, float, str, np.generic


def children(thing: Any) -> list[Any]:
    if isinstance(thing, Mapping):
        return list(thing.values())
    if isinstance(thing, list | tuple):
        return list(thing)
    return list(thing.get_params(deep=False).values()) if is_estimator(thing) else []


def is_estimator(thing: Any) -> bool:
    return hasattr(thing, "get_params") and not isinstance(thing, type)


def _parts(thing: Any) -> Iterator[Any]:
    """`thing` and all that it holds. `get_params` alone would miss the candidates of a search."""
    yield thing
    for child in children(thing):
        yield from _parts(child)


def own_parts(copy: Any, original: Any) -> list[Any]:
    """The parts of a clone that may be changed. It shares a frozen estimator with the original."""
    shared = set(map(id, _parts(original)))
    return [part for part in _parts(copy) if id(part) not in shared]


def _state_is(part: Any, state: Any) -> bool:
    return getattr(part, "__dict__", {}).get("random_state", ...) is state


def cloned(thing: Any) -> Any:
    """A clone in which `None` stands for NumPy's global generator, whose copy would hold its state of the moment."""
    from sklearn.base import clone
    from sklearn.utils import check_random_state

    copy = clone(thing, safe=False)
    for part, copied in zip(_parts(thing), _parts(copy), strict=False):
        if copied is not part and _state_is(part, check_random_state(None)):
            copied.random_state = None
    return copy


def seeded_parameters(estimator: Any) -> list[str]:
    return sorted(name for name in estimator.get_params() if name.rpartition("__")[2] == "random_state")


def seeded_clone(estimator: Any, seeds: np.random.SeedSequence) -> Any:
    """A clone with new `random_state` parameters, and a seed for each other part that has none, such as a splitter."""
    attributes = getattr(estimator, "__dict__", {})
    if attributes and all(isinstance(value, _IMMUTABLE) for value in attributes.values()):
        # `estimator` is itself an unfitted clone and has no parts, so a shallow copy will do, in a tenth of the time.
        copy = shallow_copy(estimator)
        if _state_is(copy, None) or ("random_state" in attributes and seeded_parameters(copy)):
            copy.random_state = int(seeds.generate_state(1)[0] >> 1)
        return copy
    copy, names = cloned(estimator), seeded_parameters(estimator)
    parts = own_parts(copy, estimator)
    states = iter((seeds.generate_state(len(names) + len(parts)) >> 1).tolist())
    copy.set_params(**dict(zip(names, states, strict=False)))
    for part in parts:
        if _state_is(part, None):
            part.random_state = next(states)
    return copy


def takes_pairs(estimator: Any, is_square: bool) -> bool:
    """Whether `X` has a column for each training row, as a precomputed kernel or matrix of distances does."""
    from sklearn.utils import get_tags

    # Not every wrapper passes the tag on. But a part that is "precomputed" may also be fed by an earlier step.
    has_such_a_part = is_square and any(isinstance(part, str) and part == "precomputed" for part in _parts(estimator))
    return get_tags(estimator).input_tags.pairwise or has_such_a_part


def validating_parts(estimator: Any) -> list[str]:
    """The names of the parts that hold out some of their training rows, to choose a setting or when to stop."""
    from sklearn.frozen import FrozenEstimator

    if isinstance(estimator, FrozenEstimator):
        return []
    settings = estimator.get_params(deep=False) if is_estimator(estimator) else {}
    has_folds = "cv" in settings and not (isinstance(settings["cv"], str) and settings["cv"] == "prefit")
    # Gradient boosting has no `early_stopping`, and stops early if it is given `n_iter_no_change`.
    stops = settings.get("early_stopping", settings.get("n_iter_no_change") is not None)
    own = [type(estimator).__name__] if has_folds or (stops is True and settings.get("validation_fraction")) else []
    return own + [name for child in children(estimator) for name in validating_parts(child)]
