"""A fully connected network."""

import itertools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Num, PRNGKeyArray

from jaxsl.base.classifier import class_count, membership, of_class
from jaxsl.base.model import Model
from jaxsl.base.status import Info, Status
from jaxsl.base.tags import PaddedShape, Padding, Tags
from jaxsl.data.arrays import input_matrix, training_arrays
from jaxsl.data.checks import check_choice, check_real, check_whole, real, whole
from jaxsl.learners.mlp.activations import Activation, as_activation
from jaxsl.runtime.lazy import optax
from jaxsl.solvers.descent import GradientDescent, check_solver


class Layer(NamedTuple):
    weights: Float[Array, "inputs outputs"]
    biases: Float[Array, " outputs"]

    def __call__(self, x: Float[Array, "n inputs"]) -> Float[Array, "n outputs"]:
        # Under `vmap`, a last axis of length 1 makes XLA's loops several times slower.
        product = (x @ self.weights[:, 0])[:, None] if len(self.biases) == 1 else x @ self.weights
        return product + self.biases[None]


def _widths(hidden: Any) -> Any:
    return tuple(map(whole, hidden)) if np.ndim(hidden) == 1 else whole(hidden)


def _or_adam(solver: Any) -> Any:
    return GradientDescent(0.01, tol=None, max_steps=1000, optimizer=optax.adam) if solver is None else solver


class MLP(Model):
    """Minimises `sum(w * loss) + l2 * ||weights||^2`. Biases are not penalised, and inputs are not standardised.

    Weights and biases start uniform within `+- sqrt(6 / (inputs + outputs))` of their layer.

    Args:
        hidden: The width of one hidden layer, or a tuple with the width of each.
        activation: `"tanh"`, `"relu"`, `"sigmoid"`, `"gelu"`, `"cos"`, or a JAX function.
        solver: `None` is 1,000 full-batch steps of Adam at rate 0.01.
        task: `"regression"` for squared error, or `"classification"` for a softmax's negative log-likelihood.

    >>> import jaxsl as sl
    >>> network = sl.fit(sl.MLP(8, task="classification"), [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0])
    >>> network.predict([[0, 1], [1, 1]]).tolist()
    [1, 0]
    """

    hidden: int | tuple[int, ...] = eqx.field(default=32, converter=_widths)
    activation: Activation = "tanh"
    l2: float = eqx.field(default=0.0, converter=real)
    solver: Any = eqx.field(default=None, converter=_or_adam)
    task: str = "regression"
    n_classes: int | None = eqx.field(default=None, static=True, kw_only=True, repr=False)

    trains_by_solver = True

    def __check_init__(self) -> None:
        for width in self.widths:
            check_whole("hidden", width, low=1)
        as_activation(self.activation)
        check_real("l2", self.l2, low=0)
        check_choice("task", self.task, ("regression", "classification"))
        check_solver(self.solver)

    @property
    def widths(self) -> tuple[int, ...]:
        return self.hidden if isinstance(self.hidden, tuple) else (self.hidden,)

    @property
    def is_classifier(self) -> bool:
        return self.task == "classification"

    @property
    def n_outputs(self) -> int:
        return class_count(self) if self.is_classifier else 1

    def __jaxsl_tags__(self) -> Tags:
        tags = super().__jaxsl_tags__()
        return tags.but(
            weights_count_copies=True,
            padding=Padding(columns=True, adapt=_padded, work_per_row=_work_per_row),
        )

    def init(self, key: PRNGKeyArray, x: Float[Array, "n d"]) -> list[Layer]:
        x = input_matrix(x)
        shapes = list(itertools.pairwise((x.shape[1], *self.widths, self.n_outputs)))

        def layer(key: PRNGKeyArray, inputs: int, outputs: int) -> Layer:
            bound = (6 / (inputs + outputs)) ** 0.5
            values = jax.random.uniform(key, (inputs + 1, outputs), x.dtype, -bound, bound)
            return Layer(values[1:], values[0])

        return [layer(key, *shape) for key, shape in zip(jax.random.split(key, len(shapes)), shapes, strict=True)]

    def train(
        self, key: PRNGKeyArray, x: Num[Array, "n *d"], y: Array, weights: Float[Array, " n"] | None = None
    ) -> tuple[list[Layer], Info]:
        x, y, weights = training_arrays(x, y, weights)
        layers, info = super().train(key, x, y, weights)
        if not self.is_classifier:
            return layers, info
        present = (membership(y, self.n_outputs) & (weights[:, None] > 0)).any(axis=0)
        last = layers[-1]._replace(biases=jnp.where(present, layers[-1].biases, -jnp.inf))
        return [*layers[:-1], last], info._replace(status=Status.MISSING_CLASS.where(~present.all(), info.status))

    def apply(self, params: list[Layer], x: Num[Array, "n *d"]) -> Float[Array, "n *K"]:
        x = input_matrix(x)
        for layer in params[:-1]:
            x = as_activation(self.activation)(layer(x))
        return jax.nn.log_softmax(params[-1](x)) if self.is_classifier else params[-1](x)[:, 0]

    def loss(self, output: Float[Array, "n *K"], y: Array) -> Float[Array, " n"]:
        return -of_class(output, y) if self.is_classifier else (output - y.reshape(output.shape)) ** 2

    def penalty(self, params: list[Layer]) -> Float[Array, ""] | float:
        return self.l2 * sum((layer.weights**2).sum() for layer in params)


class PaddedMLP(MLP):
    """On inputs that are padded with zeros past `n_inputs`, it starts from the weights that it would have alone."""

    n_inputs: Int[Any, ""] = eqx.field(kw_only=True)

    def init(self, key: PRNGKeyArray, x: Float[Array, "n d"]) -> list[Layer]:
        (weights, biases), *rest = super().init(key, x)
        padded, outputs = weights.shape
        rescale = jnp.sqrt((padded + outputs) / (self.n_inputs + outputs).astype(x.dtype))
        present = jnp.arange(padded)[:, None] < self.n_inputs
        return [Layer(jnp.where(present, weights * rescale, 0), biases * rescale), *rest]


def _padded(model: MLP, shape: PaddedShape) -> PaddedMLP:
    return PaddedMLP(**vars(model), n_inputs=np.int32(shape.n_inputs or shape.width))


def _work_per_row(model: MLP, n_inputs: int) -> float:
    return (n_inputs + 1) * max(model.widths, default=1)
