"""How a fit ended. Failure inside `jit` is data: a code, which drivers count, warn of or raise."""

from enum import StrEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int


class Status(StrEnum):
    """The outcome of one fit. Where several apply, the one with the highest code is reported.

    >>> Status.from_code(Status.SEPARATED.code) == "separated"
    True
    """

    CONVERGED = "converged"
    MAX_STEPS = "max_steps"
    RANK_DEFICIENT = "rank_deficient"
    SEPARATED = "separated"
    MISSING_CLASS = "missing_class"
    SINGULAR = "singular"
    DIVERGED = "diverged"

    @property
    def code(self) -> int:
        """The integer that stands for this status in the pure layer."""
        return list(Status).index(self)

    @classmethod
    def from_code(cls, code: Any) -> "Status":
        return list(cls)[int(code)]

    def where(self, condition: ArrayLike, otherwise: ArrayLike = 0) -> Int[Array, "..."]:
        """This status's code where `condition` holds, unless `otherwise` is the code of a worse one."""
        return jnp.maximum(jnp.where(condition, self.code, 0), otherwise).astype(jnp.int32)

    @property
    def advice(self) -> str:
        """The cause and the remedy."""
        return _ADVICE[self]


NO_MAXIMUM = Status.SEPARATED, Status.MISSING_CLASS
"""The likelihood of such a fit has no maximum, so it has no standard errors."""

_ADVICE = {
    Status.CONVERGED: "The solver met its stopping rule.",
    Status.MAX_STEPS: (
        "The solver reached its step limit before it had settled at a minimum. "
        "Raise max_steps or max_epochs, set standardize=True, or set tol=None to take a fixed number of steps. "
        "If the learning rate follows a schedule, check that it does not fall to 0 too soon. "
        "With l1, the columns are too nearly dependent: raise l1, or add a little l2."
    ),
    Status.RANK_DEFICIENT: (
        "The data do not determine every coefficient, so a regression took the solution of least norm, and LDA or QDA "
        "ignored the redundant columns. If you need unique coefficients, drop redundant columns, or in a regression "
        "set l2 > 0."
    ),
    Status.SEPARATED: (
        "A hyperplane separates classes, or sets apart counts of 0, so the likelihood has no maximum and the size of "
        "the coefficients means nothing. Set l2 > 0."
    ),
    Status.MISSING_CLASS: (
        "A class has no training rows, so it gets probability 0. Add rows of it, or resample with stratify=True."
    ),
    Status.SINGULAR: (
        "A covariance matrix is singular: a class has too few rows, or columns are constant or collinear within it. "
        "Drop those columns, or set shrinkage > 0. Shrinkage depends on the columns' units, so standardise them first."
    ),
    Status.DIVERGED: (
        "The numbers overflowed, or the objective grew a millionfold. "
        "Standardise the inputs (standardize=True) or lower the learning_rate."
    ),
}


class Info(NamedTuple):
    """What `train` reports beside the parameters.

    >>> Status.from_code(Info(status=Status.MAX_STEPS.code, steps=100).status).value
    'max_steps'
    """

    status: Int[ArrayLike, ""] = 0
    """A `Status.code`."""
    steps: Int[ArrayLike, ""] = 0
    """Steps taken, or epochs for SGD. 0 for a closed form."""
    history: Float[Array, " steps"] | None = None
    """The objective over the total weight, at the start and after each step; NaN past the last."""


def all_finite(tree: Any) -> Array:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)], dtype=bool).all()


def excluded_statuses(exclude: Any) -> np.ndarray:
    names = [exclude] if isinstance(exclude, str) else list(exclude or ())
    if unknown := [name for name in names if name not in list(Status)]:
        raise ValueError(f"exclude must list statuses among {', '.join(Status)}; got {unknown[0]!r}.")
    return np.array([status in names for status in Status])
