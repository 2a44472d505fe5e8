"""Notices copies or groups of rows that reach a scikit-learn estimator which validates on its own rows."""

import warnings
from collections.abc import Iterable, Iterator

from jaxsl.base.composite import Composite
from jaxsl.base.model import Model
from jaxsl.learners.compose.bagging import Bagging
from jaxsl.learners.sklearn.model import Estimator
from jaxsl.learners.sklearn.parts import validating_parts


def warn_of_copies(models: Iterable[Model], stacklevel: int, bootstrapped: bool = False) -> None:
    """For bound models. `bootstrapped` says that their training sets hold copies even before any `Bagging`."""
    if names := dict.fromkeys(name for model in models for name in _misled(model, bootstrapped)):
        warnings.warn(
            f"A bootstrap repeats rows, so {' and '.join(names)} will score held-out rows by fits to their own "
            "copies, and favour settings that overfit. Choose the settings with jaxsl.Tuned, which keeps a row's "
            "copies in one fold, or use scheme='subsample'.",
            stacklevel=stacklevel + 1,
        )


def warn_of_groups(models: Iterable[Model], stacklevel: int) -> None:
    """For a cross-validation with `groups`. Its error stays honest, but is that of a badly tuned estimator."""
    if names := dict.fromkeys(name for model in models for name in _misled(model, True)):
        warnings.warn(
            f"{' and '.join(names)} will divide the groups in its own folds, and favour settings that overfit. "
            "Choose the settings with jaxsl.Tuned, which holds out whole groups.",
            stacklevel=stacklevel + 1,
        )


def _misled(model: Model, gets_copies: bool) -> Iterator[str]:
    if isinstance(model, Estimator) and gets_copies:
        yield from validating_parts(model.estimator)
    elif isinstance(model, Composite):
        gets_copies = gets_copies or (isinstance(model, Bagging) and model.scheme == "bootstrap")
        for part in model.parts:
            yield from _misled(part, gets_copies)
