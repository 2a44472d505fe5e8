"""Training sets drawn from real data."""

from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from jaxsl.base.source import Offers, Source, TestSet
from jaxsl.data.arrays import TrainingSet
from jaxsl.data.checks import check_choice, check_whole, whole
from jaxsl.data.frames import as_frame
from jaxsl.data.reading import encode, read_classes, read_features, read_vector, read_weights
from jaxsl.data.row_order import check_same_rows, check_split_order
from jaxsl.data.schema import Schema
from jaxsl.runtime.draws import uniform_below
from jaxsl.runtime.memory import check_room
from jaxsl.runtime.pytrees import replace


class Slots(NamedTuple):
    """For each row of a training set, the stratum that it is drawn from. The strata lie end to end."""

    start: Int[Any, " n"]
    size: Int[Any, " n"]
    within: Int[Any, " n"]
    """How many earlier rows are drawn from the same stratum."""


class Resampled(Source):
    """Training sets drawn from the rows of `X` and `y`.

    Args:
        X, y: Lists, arrays or frames, matched by position. `y` holds numbers or class labels. `X` may
            hold text and missing values, for a `Pipeline` that codes and fills them.
        X_test, y_test: The test set. Without one, each row is scored by the replicates that left it out.
        scheme: `"bootstrap"` draws with replacement, and `"subsample"` without. With `"disjoint"`, a replicate is a
            partition into `n // n_train` training sets that share no row, which needs a test set.
        n_train: Rows per training set: by default all for the bootstrap, and otherwise half.
        weights: One per row. Rows are drawn with equal chances, and each keeps its weight.
        stratify: Give every training set the data's class proportions, with at least one row of each class.

    >>> import jaxsl as sl
    >>> source = sl.Resampled(range(10), range(10), scheme="subsample", n_train=4)
    >>> len(set(sl.replay(source, 0).rows))
    4
    """

    _x: Any
    _y: Any
    _weights: Any
    _x_test: Any
    _y_test: Any
    _by_class: Any
    scheme: str
    n_train: int | None = eqx.field(converter=whole)
    stratify: bool
    _schema: Schema = eqx.field(static=True)
    _classes: tuple[Any, ...] | None = eqx.field(static=True)
    _class_sizes: tuple[int, ...] | None = eqx.field(static=True)

    def __init__(
        self,
        X: Any,
        y: Any,
        X_test: Any = None,
        y_test: Any = None,
        scheme: str = "bootstrap",
        n_train: int | None = None,
        weights: Any = None,
        stratify: bool = False,
    ) -> None:
        if (X_test is None) != (y_test is None):
            raise ValueError("X_test and y_test go together: give both, or neither to score out of bag.")
        X, X_test = as_frame(X), as_frame(X_test)
        check_split_order(X, y, X_test, y_test)
        check_same_rows(X=X, y=y, weights=weights)
        check_same_rows(X_test=X_test, y_test=y_test)
        self._x, self._schema = read_features(X, allow_missing=True)
        self._weights = read_weights(weights, len(self._x))
        self._x_test = None
        if X_test is not None:
            self._x_test, self._schema = read_features(
                X_test, "X_test", self._schema, allow_missing=True, new_levels=True
            )
        y = read_vector(y, "y", len(self._x))
        y_test = None if X_test is None else read_vector(y_test, "y_test", len(self._x_test))
        if y_test is not None and (y.dtype == object) != (y_test.dtype == object):
            raise ValueError("y and y_test must both hold numbers, or both hold text labels.")
        self._y, self._y_test, self._classes = _encoded(y, y_test) if y.dtype == object else (y, y_test, None)
        self._by_class = self._class_sizes = None
        if stratify:
            codes = encode(y, read_classes(y, "With stratify=True, y"), "y")
            self._by_class = np.argsort(codes, kind="stable").astype(np.int32)
            self._class_sizes = tuple(np.bincount(codes).tolist())
        self.scheme, self.n_train, self.stratify = scheme, n_train, stratify

    def __check_init__(self) -> None:
        check_choice("scheme", self.scheme, ("bootstrap", "subsample", "disjoint"))
        check_choice("stratify", self.stratify, (False,) if self._class_sizes is None else (False, True))
        n = len(self._x)
        if n < 2:
            raise ValueError(f"X needs at least 2 rows to be resampled, got {n}.")
        most = {"bootstrap": None, "subsample": n - 1, "disjoint": n // 2}[self.scheme]
        check_whole(f"n_train (scheme={self.scheme!r}, {n} rows)", self.size, low=len(self._strata), high=most)
        if self.size > n:
            check_room("A training set", self.size, self._x.shape[1], "Lower n_train.")
        if self.scheme == "disjoint" and self._x_test is None:
            raise ValueError("scheme='disjoint' trains on nearly every row, so it needs X_test and y_test.")
        if self.scheme == "disjoint" and _quota(np.array(self._strata), self.sets * self.size).min() < self.sets:
            raise ValueError(
                f"The rarest class is too small to have a row in each of {self.sets} disjoint training sets. "
                "Raise n_train, or set stratify=False."
            )

    @property
    def sets(self) -> int:
        """Training sets per replicate."""
        return len(self._x) // self.size if self.scheme == "disjoint" else 1

    @property
    def size(self) -> int:
        """Rows per training set."""
        if self.n_train is not None:
            return self.n_train
        return len(self._x) if self.scheme == "bootstrap" else len(self._x) // 2

    @property
    def pool(self) -> TrainingSet:
        """Every row."""
        return TrainingSet(self._x, self._y.astype(float) if self._classes is None else self._y, self._weights)

    @property
    def classes(self) -> tuple[Any, ...] | None:
        return self._classes

    @property
    def distinct_rows(self) -> float | None:
        """How many different rows a training set is expected to hold, if rows can repeat."""
        n = len(self._x)
        return n * (1 - (1 - 1 / n) ** self.size) if self.scheme == "bootstrap" else None

    def schema(self, n_inputs: int) -> Schema:
        return self._schema

    def __jaxsl_offers__(self) -> Offers:
        cls = type(self)
        return Offers(self, samples_its_rows=cls.sample is Resampled.sample, is_only_its_pool=cls is Resampled)

    def refuse_missing(self) -> None:
        self._schema.refuse_missing(self._x)
        if self._x_test is not None:
            self._schema.refuse_missing(self._x_test, "X_test")

    def _for_task(self, classify: bool) -> Self:
        if classify and self._classes is None:
            y, y_test, classes = _encoded(self._y, self._y_test)
            return replace(self, _y=y, _y_test=y_test, _classes=classes)
        return super()._for_task(classify)

    def notes(self) -> list[str]:
        if self.scheme != "subsample":
            return []
        return ["Subsamples overlap, so the variance is understated by a factor of about 1 - n_train / n."]

    def partition(self, key: PRNGKeyArray) -> Int[Array, "sets n"]:
        """The row numbers of training sets that share no row."""
        sizes = np.array(self._strata, dtype=np.int32)
        kept = zip(np.cumsum(sizes) - sizes, _quota(sizes, self.sets * self.size), strict=True)
        places = _shuffle_within(key, sizes)[np.concatenate([start + np.arange(count) for start, count in kept])]
        # The rows go to the sets in turn, so that the sets' counts of a class differ by one at most.
        assigned = places.reshape(self.size, self.sets).T
        return jnp.asarray(self._by_class)[assigned] if self.stratify else assigned

    def rows(self, key: PRNGKeyArray) -> Int[Array, " n"]:
        """The row numbers of one training set."""
        if self.scheme == "disjoint":
            return self.partition(key)[0]
        return self._rows_for(key, self.row_slots())

    def row_slots(self) -> Slots:
        sizes = np.array(self._strata, dtype=np.int32)
        quota = _quota(sizes, self.size)
        starts = np.repeat(np.cumsum(sizes) - sizes, quota).astype(np.int32)
        within = np.concatenate([np.arange(count, dtype=np.int32) for count in quota])
        return Slots(start=starts, size=np.repeat(sizes, quota), within=within)

    def _rows_for(self, key: PRNGKeyArray, slots: Slots, unpadded: Any = None) -> Int[Array, " n"]:
        """A row number for each slot. If the slots are padded, `unpadded` is their true number."""
        if self.scheme == "bootstrap":
            places = uniform_below(key, slots.size, max(self._strata), unpadded) + slots.start
        else:
            places = _shuffle_within(key, np.array(self._strata, dtype=np.int32))[slots.start + slots.within]
        return jnp.asarray(self._by_class)[places] if self.stratify else places

    def sample(self, input_key: PRNGKeyArray, label_key: PRNGKeyArray) -> TrainingSet:
        rows = self.rows(input_key)
        return TrainingSet(*(jnp.asarray(column)[rows] for column in self.pool))

    def test_set(self, key: PRNGKeyArray) -> TestSet:
        out_of_bag = self._x_test is None
        x, y = (self._x, self._y) if out_of_bag else (self._x_test, self._y_test)
        target = (y if self._classes is None else y[:, None] == np.arange(len(self._classes))[None]).astype(float)
        weights = self._weights if out_of_bag else None
        x, target, weights = jax.device_put((x, target, weights))
        return TestSet(x, target, random=True, observed=True, weights=weights, out_of_bag=out_of_bag)

    @property
    def _strata(self) -> tuple[int, ...]:
        return self._class_sizes if self.stratify and self._class_sizes else (len(self._x),)


def _encoded(y: np.ndarray, y_test: np.ndarray | None) -> tuple[np.ndarray, np.ndarray | None, tuple[Any, ...]]:
    classes = read_classes(y, "y")
    return encode(y, classes, "y"), None if y_test is None else encode(y_test, classes, "y_test"), classes


def _quota(sizes: np.ndarray, total: int) -> np.ndarray:
    """Share `total` rows among strata in proportion to their sizes, with at least one each."""
    ideal = sizes / sizes.sum() * total
    quota = np.maximum(np.floor(ideal).astype(int), 1)
    while quota.sum() < total:
        quota[np.argmax(ideal - quota)] += 1
    while quota.sum() > total:
        quota[np.argmax(np.where(quota > 1, quota - ideal, -np.inf))] -= 1
    return quota


def _shuffle_within(key: PRNGKeyArray, sizes: np.ndarray) -> Int[Array, " n"]:
    """A random permutation of each run of `sizes` consecutive numbers."""
    keys, ends = jax.random.split(key, len(sizes)), np.cumsum(sizes)
    runs = (jnp.arange(end - size, end, dtype=jnp.int32) for end, size in zip(ends, sizes, strict=True))
    return jnp.concatenate([jax.random.permutation(key, run) for key, run in zip(keys, runs, strict=True)])
