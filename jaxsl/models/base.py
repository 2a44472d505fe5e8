"""The model contract, and the optional capabilities through which a model makes studies faster."""

import abc
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxsl.core.data import Schema, encode
from jaxsl.core.precision import FullPrecisionMethods, floating
from jaxsl.core.trees import replace
from jaxsl.models.held_out import FoldScorer, Splits
from jaxsl.solvers.descent import Descent, GradientDescent, Objective
from jaxsl.solvers.status import Info

_DEFAULT_SOLVER = GradientDescent(optimizer=optax.lbfgs(), max_steps=500)
_FAST_PATHS = "shortcuts", "fold_scorer", "subset_scorer", "weights_repeat_rows"
_PROMISES_OF_TRAIN = "heeds_weights", "trains_by_solver"
_CAPABILITIES = {*_FAST_PATHS, *_PROMISES_OF_TRAIN, "family", "shared_by_shortcuts"}


def changes(cls: type, parent: type) -> set[str]:
    """The fields and methods, capabilities aside, that users' classes define between `parent` and `cls`."""
    between = itertools.takewhile(lambda base: base is not parent, cls.__mro__)
    own = [base for base in between if not base.__module__.startswith("jaxsl.")]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    return {name for name in names if not name.startswith(("__", "_abc"))} - _CAPABILITIES


class Model(FullPrecisionMethods):
    """Hyperparameters only, with two pure methods: `train` and `apply`.

    Write those two. Or write `init`, `apply`, `loss` and perhaps `penalty`, and `train` minimises
    `sum(weights * loss) + penalty` with the field `solver`, or with L-BFGS if there is none.

    Float fields are traced, so a grid over them compiles once. A classifier has a static field `n_classes`.
    """

    narrows_inputs: ClassVar[bool] = False
    """True for a model with a `dtype` field, which wants float64 data so as to centre them before rounding."""

    def __init_subclass__(cls, **options: Any) -> None:
        """A capability vouches only for the class that declares it, so a subclass that computes otherwise loses it."""
        super().__init_subclass__(**options)
        for name in (*_FAST_PATHS, *_PROMISES_OF_TRAIN):
            owner = next(base for base in cls.__mro__ if name in vars(base))
            changed = changes(cls, owner)
            if owner is not Model and (changed if name in _FAST_PATHS else "train" in changed):
                setattr(cls, name, vars(Model)[name])

    def train(
        self, key: PRNGKeyArray, x: Float[Array, "n d"], y: Array, weights: Float[Array, " n"] | None = None
    ) -> tuple[PyTree, Info]:
        """Fit to one training set. Weights are frequencies, and a classifier's `y` is in `0..K-1`."""
        return self.descent.minimise(Objective(self, *training_arrays(x, y, weights)), key)

    @abc.abstractmethod
    def apply(self, params: PyTree, x: Float[Array, "n d"]) -> Float[Array, "n *K"]:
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

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def descent(self) -> Any:
        """The solver that the default `train` uses."""
        return getattr(self, "solver", None) or _DEFAULT_SOLVER

    @property
    def trains_by_solver(self) -> bool:
        """Whether `train` uses `solver` only by calling its `minimise`. One run then serves every step limit."""
        return type(self).train is Model.train

    def with_solver(self, solver: Any) -> Self:
        return replace(self, solver=solver)

    def with_limit(self, limit: int) -> Self:
        """This model with another `max_steps` or `max_epochs`."""
        field = "max_epochs" if hasattr(self.descent, "max_epochs") else "max_steps"
        return self.with_solver(replace(self.descent, **{field: limit}))

    @property
    def _has_snapshots(self) -> bool:
        return self.trains_by_solver and isinstance(getattr(self, "solver", None), Descent)

    @property
    def is_classifier(self) -> bool:
        return hasattr(self, "n_classes")

    @property
    def classes_count(self) -> int:
        if (count := getattr(self, "n_classes", None)) is None:
            raise ValueError(f"In the pure layer, give the number of classes: {self.name}(n_classes=...).")
        return count

    def with_classes(self, n_classes: int | None) -> Self:
        return replace(self, n_classes=n_classes)

    def describe(self, params: PyTree, x: Array, y: Array, weights: Array) -> dict[str, Any]:
        """Named arrays that become attributes of a `Fit`, such as `coef`."""
        return {}

    def settled(self, params: PyTree) -> tuple["Model", PyTree, dict[str, Any]] | None:
        """For a model that chooses among others: the one chosen, its parameters, and more attributes of the `Fit`."""
        return None

    def bind(self, schema: Schema, x: np.ndarray, n_classes: int | None, dtype: str) -> Self:
        """This model with the static facts of a data set filled in. Drivers call it once, before any tracing.

        `x` holds every row that the data are known to have, or a sample if they are simulated.
        """
        schema.refuse_text(self.categorical_columns(schema))
        model = self.with_classes(n_classes) if self.is_classifier else self
        return replace(model, dtype=dtype) if self.narrows_inputs else model

    def categorical_columns(self, schema: Schema) -> tuple[int, ...]:
        """The input columns that may hold text."""
        return ()

    def levels_by_column(self) -> dict[int, tuple[float, ...]]:
        """For each categorical column of a bound model, the numbers that stand for its categories."""
        return {}

    def check_categories(self, x: np.ndarray, name: str, schema: Schema) -> None:
        """A category outside the levels is an error in a driver, and gives NaN in the pure layer."""
        for column, levels in self.levels_by_column().items():
            encode(x[:, column], levels, f"{name} ({schema.label(column)})")

    def check_labels(self, labels: tuple[Any, ...] | None) -> None:
        """Raise if the model was declared for other classes than these."""

    def check_width(self, n_inputs: int) -> None:
        """Raise if so many inputs make this model too large. A study calls this before it draws any data."""

    def n_coefficients(self, n_inputs: int) -> int | None:
        """How many rows the model can interpolate, if that is known."""
        return None

    def complexity(self) -> float | None:
        """Orders models that have as many coefficients, the simplest first. By default, minus the field `l2`."""
        return -float(np.mean(l2)) if (l2 := getattr(self, "l2", None)) is not None else None

    @property
    def heeds_weights(self) -> bool:
        """Whether a row of weight 0 surely has no effect. Folds of unequal size can then be padded to one shape."""
        return self.trains_by_solver

    @property
    def weights_repeat_rows(self) -> bool:
        """Whether, its solver aside, `train` treats a row of weight 2 exactly as that row twice."""
        return False

    def fold_scorer(self, cells: Sequence[Any], setting: "Setting", splits: Splits, predict: bool) -> FoldScorer | None:
        """A way to cross-validate `cells` that is faster than `shortcuts`, which get the folds that it declines."""
        return None

    def subset_scorer(
        self, subsets: Int[Any, "cells chosen"], setting: "Setting", splits: Splits, predict: bool
    ) -> FoldScorer | None:
        """The same for this model on each of several subsets of the input columns."""
        return None

    def family(self) -> "Model":
        """A representative of the models that `shortcuts` can fit together, such as all degrees of a polynomial."""
        return self.with_limit(0) if self._has_snapshots else self

    def shared_by_shortcuts(self) -> PyTree:
        """Parts whose numbers must be equal in all the cells that `shortcuts` is given."""
        return None

    def shortcuts(self, cells: Sequence[Any], setting: "Setting") -> list["Shortcut"]:
        """Faster ways to fit `cells`, which are of this model's family, best first.

        A training set that one declines goes to the next, and in the end to `train`.
        """
        from jaxsl.models.descent_shortcuts import descent_shortcuts  # which builds on this module

        return descent_shortcuts(cells, setting) if self._has_snapshots else []


class Setting(NamedTuple):
    """What a study knows before it starts."""

    x: np.ndarray
    """Rows like those of the training sets. If `pooled`, every training set is made of exactly these."""
    y: np.ndarray
    weights: np.ndarray
    pooled: bool
    n_train: int
    x_test: np.ndarray
    loss: Callable[[Array, Array], Array]
    """The study's loss for each row, from the output of `apply` and the labels."""
    dtype: str | None = None
    """The precision of the fits."""
    classes: tuple[Any, ...] | None = None
    """The labels that `y = 0..K-1` stand for."""
    folded: bool = False
    """Whether the training sets are folds, whose predictions go back to the user."""

    @property
    def counts_votes(self) -> bool:
        """Whether the loss sees only which class wins."""
        return getattr(self.loss, "name", None) == "zero_one"

    @property
    def needs_probabilities(self) -> bool:
        """If not, a classifier's shortcut may give any scores with the same winner."""
        return self.folded or not self.counts_votes


class Outcome(NamedTuple):
    """Every cell fitted to every training set of a chunk."""

    predictions: Float[Array, "sets cells points *K"]
    train_error: Float[Array, "sets cells"]
    status: Int[Array, "sets cells"]
    done: Bool[Array, " sets"]
    """False for a training set on which this way of fitting cannot vouch for its answer."""


class Shortcut(eqx.Module):
    """Fits several cells to a chunk of training sets, with the answers that `train` and `apply` would give."""

    @property
    def pooled(self) -> bool:
        """True to be called with no `y`, and with a weight for each row of the setting: weight times draws.

        `x` is then the row numbers that were drawn, or `None` for folds.
        """
        return False

    @property
    def readout(self) -> Float[Array, "points k"] | None:
        """If given, the outcome holds `k` coefficients per fit, and this matrix turns them into predictions."""
        return None

    @abc.abstractmethod
    def __call__(self, keys: PRNGKeyArray, x: Any, y: Any, weights: Float[Array, "sets n"]) -> Outcome: ...


def input_matrix(x: Any) -> Float[Array, "n d"]:
    """Floats with one row per case. A vector is one column."""
    x = floating(x)
    if x.ndim not in (1, 2):
        raise ValueError(f"x must have shape (n, d), got {x.shape}.")
    return x[:, None] if x.ndim == 1 else x


def training_arrays(x: Any, y: Any, weights: Any) -> tuple[Float[Array, "n d"], Array, Float[Array, " n"]]:
    """The arguments of `train` in their standard shapes, so that `(n, 1)` never broadcasts against `(n,)`."""
    x = input_matrix(x)
    y, weights = jnp.asarray(y), jnp.ones(len(x), x.dtype) if weights is None else jnp.asarray(weights, x.dtype)
    for name, vector in (("y", y), ("weights", weights)):
        if vector.shape not in ((len(x),), (len(x), 1)):
            raise ValueError(f"{name} must have shape ({len(x)},) to match x, got {vector.shape}.")
    return x, y.reshape(-1), weights.reshape(-1)


def weighted_mean(values: Float[Array, "n *d"], weights: Float[Array, " n"]) -> Float[Array, "*d"]:
    """Exact for a constant column, and blind to rows of weight 0 even if they are not finite."""
    anchor = values[jnp.argmax(weights)]
    counts = weights.reshape(-1, *[1] * (values.ndim - 1)) > 0
    return anchor + weights @ jnp.where(counts, values - anchor[None], 0) / weights.sum()


def mean_loss(losses: Float[Array, "*sets n"], weights: Float[Array, "*sets n"]) -> Float[Array, "*sets"]:
    """A weighted mean in which a row of weight 0 does not count, even if its loss is infinite."""
    return jnp.where(weights > 0, weights * losses, 0).sum(axis=-1) / weights.sum(axis=-1)
