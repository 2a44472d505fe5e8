"""Discrete variables on a given acyclic graph, for inference and as a classifier."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Num, PRNGKeyArray

from jaxsl.base.categories import Levels, TakesCategories
from jaxsl.base.classifier import Classifier, class_count
from jaxsl.base.model import TrainingFacts
from jaxsl.base.probabilities import check_probabilities, log_posterior
from jaxsl.base.status import Info, Status
from jaxsl.base.tags import Tags
from jaxsl.data.arrays import input_matrix, training_arrays
from jaxsl.data.checks import check_real, real
from jaxsl.data.schema import Schema
from jaxsl.learners.generative.categories import count, levels_of, locate, log_frequencies, log_or_never
from jaxsl.learners.generative.inference import Network, check_size, parents_first
from jaxsl.runtime.pytrees import replace


class _Node(NamedTuple):
    name: Hashable
    family: tuple[int, ...]
    """The places of its parents, and then its own."""
    states: tuple[Any, ...] | None
    column: int | None
    """Where it is in `x`. The target is in `y`."""
    levels: tuple[float, ...]
    """The number that stands for each state there."""
    declared: bool


class Queries:
    """Exact inference. `evidence` maps variables to their observed states.

    `likelihoods` maps variables to `P(what was seen | state)`: a dict by state, or a list in the order of `states`.
    """

    def _network(self) -> Network:
        raise NotImplementedError

    @property
    def states(self) -> dict[Hashable, tuple[Any, ...]]:
        return self._network().states

    @property
    def tables(self) -> dict[Hashable, np.ndarray]:
        """`P(variable | parents)`, with one axis for each parent and then one for the variable."""
        return self._network().tables

    def query(self, variables: Any, evidence: Any = None, likelihoods: Any = None) -> np.ndarray:
        """The posterior over a variable's `states`; for a list of variables, their joint, with one axis each."""
        return self._network().query(variables, evidence, likelihoods)

    def log_probability(self, evidence: Any = None, likelihoods: Any = None) -> float:
        return self._network().log_probability(evidence, likelihoods)

    def probability(self, evidence: Any = None, likelihoods: Any = None) -> float:
        """The probability of the evidence."""
        return float(np.exp(self.log_probability(evidence, likelihoods)))

    def sample(self, n: int, seed: int = 0) -> Any:
        """A pandas frame of `n` independent cases, with one column per variable."""
        return self._network().sample(n, seed)


class BeliefNetwork(Classifier, TakesCategories, Queries):
    """A belief network. Training counts its tables, unless they are given.

    Args:
        parents: Maps each variable's name to a list of its parents. A variable without parents may be left out.
        target: The variable that `y` holds. The others are the columns of `X`: by name in a frame, and otherwise by
            position, which is their name if they are named `0..d-1`, or else their order in `parents`.
        smoothing: Added to every count.
        tables: Maps every variable to `P(variable | parents)`, with an axis for each parent and a last for itself.
        states: Maps variables to their states, in the tables' order. By default they are `0, 1, ...` for given tables,
            and otherwise the values in the data, sorted.

    >>> tables = {"rain": [0.8, 0.2], "wet": [[0.9, 0.1], [0.2, 0.8]]}
    >>> BeliefNetwork({"wet": ["rain"]}, "rain", tables=tables).query("rain", {"wet": 1}).round(3)
    array([0.333, 0.667])
    """

    _nodes: tuple[_Node, ...] = eqx.field(static=True)
    _tables: tuple[Any, ...] | None
    _target: Hashable = eqx.field(static=True)
    smoothing: float = eqx.field(converter=real)
    n_classes: int | None = eqx.field(static=True, repr=False)
    dtype: str | None = eqx.field(static=True, repr=False)

    narrows_inputs: ClassVar[bool] = True
    heeds_weights = True

    def __init__(
        self,
        parents: Mapping[Any, Any],
        target: Any = None,
        smoothing: float = 1.0,
        *,
        tables: Mapping[Any, Any] | None = None,
        states: Mapping[Any, Any] | None = None,
        n_classes: int | None = None,
    ) -> None:
        graph = _read_graph(parents)
        known = {name: _listed(f"states[{name!r}]", values) for name, values in (states or {}).items()}
        if unknown := [
            name for name in (*known, *(tables or ()), *[target] * (target is not None)) if name not in graph
        ]:
            raise ValueError(f"{unknown[0]!r} is not a variable of the graph, which has {list(graph)[:40]}.")
        self._tables = None if tables is None else _read_tables(tables, graph, known)
        places, columns = {name: i for i, name in enumerate(graph)}, [name for name in graph if name != target]
        columns = sorted(columns) if set(columns) == set(range(len(columns))) else columns
        self._nodes = tuple(
            _Node(
                name,
                tuple(places[member] for member in (*graph[name], name)),
                known.get(name),
                None if name == target else columns.index(name),
                tuple(range(len(known.get(name, ())))),
                name in known,
            )
            for name in graph
        )
        self._target, self.smoothing, self.dtype = target, smoothing, None
        self.n_classes = len(known[target]) if n_classes is None and target in known else n_classes

    def __check_init__(self) -> None:
        check_real("smoothing", self.smoothing, low=0)

    def __repr__(self) -> str:
        return f"BeliefNetwork({self.parents}, {self.target!r}, smoothing={self.smoothing})"

    @property
    def target(self) -> Hashable:
        return self._target

    @property
    def parents(self) -> dict[Hashable, tuple[Hashable, ...]]:
        return {node.name: tuple(self._nodes[i].name for i in node.family[:-1]) for node in self._nodes}

    def _network(self, params: Any = None, labels: Any = None) -> Network:
        """With its own tables, or with those of a fit whose classes have these `labels`."""
        tables = self._tables if params is None else [np.exp(np.asarray(table, float)) for table in params]
        if tables is None:
            raise ValueError("This network has no tables yet. Give tables=, or count them with jaxsl.fit.")
        states = {node.name: node.states or tuple(labels) for node in self._nodes}
        return Network(self.parents, states, dict(zip(states, tables, strict=True)))

    def categorical_columns(self, schema: Schema) -> tuple[int, ...]:
        return tuple(range(schema.width))

    def names_columns(self) -> bool:
        return True

    def levels_by_column(self) -> Levels:
        return {node.column: node.levels for node in self._nodes if node.column is not None}

    def __jaxsl_tags__(self) -> Tags:
        tags = super().__jaxsl_tags__()
        return tags.but(fit_class="NetworkFit")

    def check_training_set(self, facts: TrainingFacts) -> None:
        labels = facts.target.classes
        if labels is not None and (states := self._target_node.states) is not None and set(states) != set(labels):
            raise ValueError(
                f"The target has the states {list(states)}, but y holds {list(labels)}. "
                "Give y's labels as the target's states."
            )

    def bind(self, schema: Schema, x: np.ndarray, n_classes: int | None, dtype: str) -> Self:
        inputs = [node.name for node in self._nodes if node is not self._target_node]
        if schema.width != len(inputs) or set(schema.names or inputs) != set(inputs):
            raise ValueError(
                f"X must have one column for each variable but the target, {inputs}; "
                f"got {schema.width if schema.names is None else list(schema.names)}."
            )
        nodes = tuple(_bound(node, schema, x, n_classes) for node in self._nodes)
        for node in nodes:
            check_size(repr(node.name), [len(nodes[i].levels) for i in node.family], "Give it fewer parents.")
        return replace(super().bind(schema, x, n_classes, dtype), _nodes=nodes)

    @property
    def _target_node(self) -> _Node:
        if self.target is None:
            raise ValueError("As a classifier, a BeliefNetwork needs a target: the variable that y holds.")
        return next(node for node in self._nodes if node.column is None)

    def _class_states(self) -> np.ndarray:
        """The target's state for each class. Classes are sorted, and declared states need not be."""
        states = self._target_node.states
        return np.arange(class_count(self)) if states is None else np.argsort(states)

    def _locate(self, x: Array) -> tuple[list[Any], Array]:
        """Each variable's state in each row, `None` for the target; and whether all were found."""
        levels = self.levels_by_column()
        if not all(levels.values()):
            raise ValueError("In the pure layer, give the states of every variable: BeliefNetwork(..., states=...).")
        if x.shape[1] != len(levels):
            raise ValueError(f"x must have one column for each variable but the target, {len(levels)}; got {x.shape}.")
        found = {column: locate(x[:, column], values) for column, values in levels.items()}
        positions = [None if node.column is None else found[node.column][0] for node in self._nodes]
        return positions, jnp.stack([known for _, known in found.values()]).all(axis=0)

    def train(
        self, key: PRNGKeyArray, x: Num[Array, "n *d"], y: Array, weights: Float[Array, " n"] | None = None
    ) -> tuple[tuple[Array, ...], Info]:
        """The parameters are the tables' logarithms. Unless the model is bound, `x` holds state numbers."""
        x, y, weights = training_arrays(x, y, weights)
        dtype, class_states = self.dtype or x.dtype, self.counting_classes(y)._class_states()
        if self._tables is not None:
            return tuple(log_or_never(jnp.asarray(table, dtype)) for table in self._tables), Info()
        positions, known = self._locate(x)
        positions = [jnp.asarray(class_states)[y.astype(jnp.int32)] if at is None else at for at in positions]
        sizes = [len(class_states if node.column is None else node.levels) for node in self._nodes]
        tables, status = [], Status.DIVERGED.where((~known & (weights > 0)).any())
        for node in self._nodes:
            counts = count([positions[i] for i in node.family], known, weights, tuple(sizes[i] for i in node.family))
            possible = jnp.ones(counts.shape[-1], bool) if node.declared and node.column is not None else None
            tables.append(log_frequencies(counts, self.smoothing, possible).astype(dtype))
            if node.column is None:
                status = Status.MISSING_CLASS.where(
                    (counts.reshape(-1, len(class_states)).sum(axis=0) == 0).any(), status
                )
        return tuple(tables), Info(status)

    def apply(self, params: tuple[Array, ...], x: Num[Array, "n *d"]) -> Float[Array, "n K"]:
        """With every other variable observed, only the tables that hold the target matter."""
        positions, known = self._locate(input_matrix(x))
        target = self._target_node.family[-1]
        own = params[target]
        classes = replace(self, n_classes=own.shape[-1])._class_states()
        indices = [classes[None] if at is None else at[:, None] for at in positions]
        factors = [
            jnp.broadcast_to(table[tuple(indices[i] for i in node.family)], (len(known), len(classes)))
            for node, table in zip(self._nodes, params, strict=True)
            if target in node.family
        ]
        possible = (own.reshape(-1, len(classes)) > -jnp.inf).any(axis=0)[classes]
        start = jnp.where(possible[None], jnp.zeros_like(factors[0]), -jnp.inf)
        return jnp.where(known[:, None], log_posterior(start, factors), jnp.nan)


def _listed(name: str, values: Any) -> tuple[Any, ...]:
    listed = values if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    listed = tuple(value.item() if isinstance(value, np.generic) else value for value in listed)
    if isinstance(values, set | frozenset) or len(set(listed)) < len(listed):
        raise ValueError(f"{name} must be a list without repeats, got {values!r}.")
    return listed


def _read_graph(parents: Any) -> dict[Any, tuple[Any, ...]]:
    if not isinstance(parents, Mapping) or not parents:
        raise ValueError(f"parents must be a dict such as {{'wet': ['rain', 'sprinkler']}}, got {parents!r}.")
    graph = {name: _listed(f"parents[{name!r}]", values) for name, values in parents.items()}
    return graph | {name: () for name in parents_first(graph) if name not in graph}


def _read_tables(tables: Mapping[Any, Any], graph: dict[Any, Any], states: dict[Any, Any]) -> tuple[np.ndarray, ...]:
    """The checked tables. They fill in the `states` that were left out."""
    if absent := [name for name in graph if name not in tables]:
        raise ValueError(f"tables must hold every variable, but it lacks {absent}.")
    arrays = {name: np.array(tables[name], dtype=float) for name in graph}
    for name, table in arrays.items():
        check_probabilities(f"tables[{name!r}]", table)
        states.setdefault(name, tuple(range(table.shape[-1])))
    for name, table in arrays.items():
        family = [*graph[name], name]
        if table.shape != (shape := tuple(len(states[member]) for member in family)):
            raise ValueError(f"tables[{name!r}] must have shape {shape}, for {family}, got {table.shape}.")
    return tuple(table / table.sum(axis=-1, keepdims=True) for table in arrays.values())


def _bound(node: _Node, schema: Schema, x: np.ndarray, n_classes: Any) -> _Node:
    if node.column is None:
        if node.states is not None and len(node.states) != n_classes:
            raise ValueError(f"The target has the states {list(node.states)}, but y holds {n_classes} classes.")
        return node._replace(levels=tuple(range(n_classes)))
    column = node.column if schema.names is None else schema.names.index(node.name)
    levels = levels_of(schema, x, column)
    seen = schema.levels[column] or tuple(int(level) if level.is_integer() else level for level in levels)
    if not node.declared or node.states is None:
        return node._replace(states=seen, column=column, levels=levels)
    if unknown := [state for state in seen if state not in node.states]:
        raise ValueError(f"X holds {unknown[0]!r} for {node.name!r}, whose states are {list(node.states)}.")
    codes = dict(zip(seen, levels, strict=True))
    # A number stands for itself. Text that the data lack has no code, so nothing may match it.
    spare = [np.inf if schema.levels[column] or isinstance(state, str) else float(state) for state in node.states]
    return node._replace(column=column, levels=tuple(map(codes.get, node.states, spare)))
