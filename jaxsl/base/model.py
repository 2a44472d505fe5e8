"""The model contract."""

import abc
from typing import Any, ClassVar, Self

import numpy as np
from jaxtyping import Array, Float, Num, PRNGKeyArray, PyTree

from jaxsl.base import traits
from jaxsl.base.status import Info
from jaxsl.data.arrays import training_arrays
from jaxsl.data.schema import Schema
from jaxsl.runtime.precision import FullPrecisionMethods
from jaxsl.runtime.pytrees import replace
from jaxsl.runtime.users_code import is_builtin
from jaxsl.solvers.descent import Objective

_promise: Any = property
"""A property that a subclass may replace with a plain `True`, which a type checker would not allow of `property`."""


class Model(FullPrecisionMethods):
    """Hyperparameters only, with two pure methods: `train` and `apply`.

    Write those two. Or write `init`, `apply`, `loss` and perhaps `penalty`, and `train` minimises
    `sum(weights * loss) + penalty` with the field `solver`, or with L-BFGS if there is none.

    Float fields are traced, so a grid over them compiles once. A classifier has a static field `n_classes`.
    """

    narrows_inputs: ClassVar[bool] = False
    """True for a model with a `dtype` field, which wants float64 data so as to centre them before rounding."""

    def train(
        self, key: PRNGKeyArray, x: Num[Array, "n *d"], y: Array, weights: Float[Array, " n"] | None = None
    ) -> tuple[PyTree, Info]:
        """Fit to one training set. Weights are frequencies, and a classifier's `y` is in `0..K-1`."""
        return traits.solver(self).minimise(Objective(self, *training_arrays(x, y, weights)), key)

    @abc.abstractmethod
    def apply(self, params: PyTree, x: Num[Array, "n *d"]) -> Float[Array, "n *K"]:
        """`(n,)` predictions, or `(n, K)` log-probabilities."""

    def init(self, key: PRNGKeyArray, x: Float[Array, "n d"]) -> PyTree:
        """The parameters to start from."""
        raise ValueError(f"{self.name} needs either a train method, or init and loss methods.")

    def loss(self, output: Float[Array, "n *K"], y: Array) -> Float[Array, " n"]:
        """The loss of each row, given the output of `apply`."""
        raise ValueError(f"{self.name} needs either a train method, or init and loss methods.")

    def penalty(self, params: PyTree) -> Float[Array, ""] | float:
        """The term added to the summed loss, its coefficient included."""
        return 0.0

    def describe(self, params: PyTree, x: Array, y: Array, weights: Array) -> dict[str, Any]:
        """Named arrays that become attributes of a `Fit`, such as `coef`."""
        return {}

    def n_coefficients(self, n_inputs: int) -> int | None:
        """How many coefficients a fit has, if that is known. `simplest` prefers the cell with the fewest."""
        return None

    def complexity(self) -> float | None:
        """Orders models that have as many coefficients, the simplest first. By default, minus the field `l2`."""
        l2 = np.asarray(getattr(self, "l2", None))
        return -float(l2.mean()) if l2.dtype.kind in "iuf" else None

    def bind(self, schema: Schema, x: np.ndarray, n_classes: int | None, dtype: str) -> Self:
        """This model with the static facts of a data set filled in. Drivers call it once, before any tracing.

        `x` holds every row that the data are known to have, or a sample if they are simulated.
        """
        schema.refuse_text(traits.categorical_columns(self, schema))
        model = traits.with_classes(self, n_classes) if self.is_classifier else self
        return replace(model, dtype=dtype) if self.narrows_inputs else model

    @_promise
    def heeds_weights(self) -> bool:
        """Whether rows of weight 0 have no effect. jaxsl can then pad training sets to one size."""
        return self.trains_by_solver

    @_promise
    def trains_by_solver(self) -> bool:
        """Whether `train` uses `solver` only by calling its `minimise`. One run then serves every step limit."""
        return type(self).train is Model.train

    @property
    def is_classifier(self) -> bool:
        return hasattr(self, "n_classes")

    @property
    def name(self) -> str:
        """For tables and messages."""
        return type(self).__name__

    def __init_subclass__(cls, **options: Any) -> None:
        """A parent's promises about its `train` say nothing of a user's own, so such a subclass must make them anew."""
        super().__init_subclass__(**options)

        def depth(name: str) -> int:
            return next(i for i, base in enumerate(cls.__mro__) if name in vars(base))

        for promise in "heeds_weights", "trains_by_solver":
            if not is_builtin(cls.__mro__[depth("train")]) and depth("train") < depth(promise):
                setattr(cls, promise, vars(Model)[promise])
