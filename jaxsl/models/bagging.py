"""Bagging of any model, and with it random forests and deep ensembles."""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from jaxsl.core.arrays import TrainingSet, input_matrix, training_arrays
from jaxsl.core.checks import check_choice, check_whole, whole
from jaxsl.core.trees import replace, runs_on_host
from jaxsl.models import adopt, traits
from jaxsl.models.base import Model
from jaxsl.models.classifier import count_classes, membership
from jaxsl.models.composite import Composite
from jaxsl.models.tree import Tree
from jaxsl.solvers.status import Info, Status

MOST_MEMBERS = 100_000
_ROWS_KEY = 2**32 - 1  # no `split` of a member's key reaches this, so its rows and its learner are independent
_ENTRIES_AT_ONCE = 2**24


class Bagging(Composite):
    """The mean prediction, or probability, of `members` fits. A random forest is `Bagging(Tree(max_features=...))`.

    Member `m` has the key `fold_in(key, m)`, so a smaller ensemble is the first members of a larger one.

    Args:
        model: Any model.
        members: The number of fits.
        scheme: `"bootstrap"` draws, with replacement, as many rows as have positive weight, each keeping its weight.
            `"subsample"` draws half as many, without replacement. With `None`, all members get the same rows and differ
            only in their keys, as in a deep ensemble.
    """

    model: Model = eqx.field(converter=adopt.as_model)
    members: int = eqx.field(default=50, converter=whole)
    scheme: str | None = "bootstrap"
    dtype: str | None = eqx.field(default=None, static=True, kw_only=True, repr=False)

    def __check_init__(self) -> None:
        check_whole("members", self.members, low=1, high=MOST_MEMBERS)
        check_choice("scheme", self.scheme, ("bootstrap", "subsample", None))

    @property
    def name(self) -> str:
        return f"Bagging({self.model.name})"

    @property
    def parts(self) -> tuple[Model, ...]:
        return (self.model,)

    def with_parts(self, parts: tuple[Model, ...]) -> Self:
        return replace(self, model=parts[0])

    def complexity(self) -> float | None:
        return traits.complexity(self.model)

    def why_not_linear_in_y(self) -> str | None:
        return traits.why_not_linear_in_y(self.model)

    def least_rows(self) -> int:
        return traits.least_rows(self.model) * (2 if self.scheme == "subsample" else 1)

    def check_training_set(self, n_rows: int, total_weight: float, y: Any) -> None:
        own = max(n_rows // 2, 1) if self.scheme == "subsample" else n_rows
        traits.check_training_set(self.model, own, total_weight * own / n_rows, y)

    def train(self, key: PRNGKeyArray, x: Array, y: Array, weights: Array | None = None) -> tuple[PyTree, Info]:
        params, statuses, steps = self.train_members(key, TrainingSet(*training_arrays(x, y, weights)))
        return params, Info(statuses.max(), steps.max())

    def train_members(self, key: PRNGKeyArray, data: TrainingSet) -> tuple[PyTree, Int[Array, " m"], Int[Array, " m"]]:
        """Every member's parameters, status and steps. A class counts as missing only if all the rows lack it."""
        model, lacks_a_class = self.model, False
        if self.is_classifier:
            model = traits.with_classes(model, n_classes := count_classes(self, data.y))
            lacks_a_class = ~(membership(data.y, n_classes) & (data.weights > 0)[:, None]).any(axis=0).all()

        def train(member: Array) -> tuple[PyTree, Array, Array]:
            own_key = jax.random.fold_in(key, member)
            params, info = adopt.train(model, self.dtype or data.x.dtype.name, own_key, *self._rows(own_key, data))
            status = jnp.where(info.status == Status.MISSING_CLASS.code, 0, info.status)
            return params, Status.MISSING_CLASS.where(lacks_a_class, status), jnp.asarray(info.steps)

        members = jnp.arange(self.members, dtype=jnp.uint32)
        if runs_on_host(model):  # fitted estimators cannot be stacked
            params, statuses, steps = zip(*map(train, members), strict=True)
            return list(params), jnp.stack(statuses), jnp.stack(steps)
        return self._each_member(train, members, len(data.y))

    def apply(self, params: PyTree, x: Array) -> Array:
        mean = self.member_predictions(params, input_matrix(x)).mean(axis=0)
        return jnp.log(mean) if self.is_classifier else mean

    def member_predictions(self, params: PyTree, x: Array) -> Float[Array, "members n *K"]:
        """Their predictions, or their probabilities."""

        def predict(member: tuple[Array, PyTree]) -> Array:
            output = adopt.apply(self.model, self.dtype or x.dtype.name, member[1], x).astype(x.dtype)
            return jnp.exp(output) if self.is_classifier else output

        if runs_on_host(self.model):
            return jnp.stack([predict((x, member)) for member in params])
        longest = max([len(x), *(leaf.shape[1] for leaf in jax.tree.leaves(params) if leaf.ndim > 1)])
        return self._each_member(predict, (jnp.arange(self.members), params), longest)

    def _each_member(self, function: Callable[[Any], Any], inputs: Any, rows: int) -> Any:
        """Side by side, as many as leave each of them room for a square matrix of its rows."""
        most = max(_ENTRIES_AT_ONCE // rows**2, 1)
        if most >= self.members:
            return jax.vmap(function)(inputs)
        at_once = max(size for size in range(1, most + 1) if self.members % size == 0)
        return jax.lax.map(function, inputs, batch_size=at_once)

    def _rows(self, key: PRNGKeyArray, data: TrainingSet) -> TrainingSet:
        """A member's training set. Rows of weight 0 change none of its draws."""
        if self.scheme is None:
            return data
        n, n_present = len(data.y), (data.weights > 0).sum(dtype=jnp.int32)
        slots, uniform = jnp.arange(n), jax.random.uniform(jax.random.fold_in(key, _ROWS_KEY), (n,), data.weights.dtype)
        if self.scheme == "bootstrap":
            places, wanted = jnp.minimum((uniform * n_present).astype(jnp.int32), n_present - 1), slots < n_present
        else:
            places = jnp.argsort(jnp.where(slots < n_present, uniform, 2))[: max(n // 2, 1)]
            wanted = slots[: len(places)] < jnp.maximum(n_present // 2, 1)
        rows = jnp.nonzero(data.weights > 0, size=n)[0][jnp.where(wanted, places, places[0])]
        if type(self.model) is Tree:  # it takes counts as it would copies, and all members then share one sort
            return data._replace(weights=jnp.zeros(n, jnp.int32).at[rows].add(wanted.astype(jnp.int32)) * data.weights)
        return TrainingSet(data.x[rows], data.y[rows], data.weights[rows] * wanted)


def forest(members: int = 50, task: str = "regression", **tree: Any) -> Bagging:
    """With the usual number of columns at a node, unless it is given."""
    usual = "sqrt" if task == "classification" else "third"
    tree.setdefault("max_features", usual)
    return Bagging(Tree(**tree, task=task), members)
