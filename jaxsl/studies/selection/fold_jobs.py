"""The job of cross-validation: replicate `f` fits a block of cells without fold `f`, and scores them on it."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from jaxsl.core.code_space import check_programs
from jaxsl.core.trees import signature
from jaxsl.engine.job import Job, streams
from jaxsl.engine.tallies import Tallies
from jaxsl.models import adopt
from jaxsl.models.base import Model, Setting, Shortcut, mean_loss
from jaxsl.models.held_out import UNUSED, FoldScorer, Scores, Splits
from jaxsl.sources.base import TrainingSet
from jaxsl.studies.shared.blocks import Plain, blocks, sharing
from jaxsl.studies.shared.cells import Cells, alike
from jaxsl.studies.shared.losses import Loss
from jaxsl.studies.shared.probes import keys_of


class FoldJob(Job):
    scorer: FoldScorer
    count: int
    predict: bool

    def __call__(self, keys: PRNGKeyArray, numbers: Array) -> tuple[dict[str, Array], Array]:
        folds = jnp.minimum(numbers, self.count - 1).astype(jnp.int32)
        scores = self.scorer(jax.vmap(streams)(keys)[2], folds)
        kept = {"error": scores.error, "train_error": scores.train_error, "status": scores.status.astype(jnp.int8)}
        if self.predict and scores.predictions is not None:
            kept["predictions"] = scores.predictions.astype(float)
        return kept, scores.done

    def tally(self, outputs: Any, used: Array, numbers: Array) -> Tallies:
        return {}

    def keep(self, outputs: dict[str, Array]) -> dict[str, Array]:
        return outputs


def training_rows(trains: Array, size: int) -> tuple[Int[Array, " size"], Array]:
    """The marked rows, padded by going through them again, and which entries are not padding.

    A weight of 0 would not hide a held-out row from a model that ignores weights, so none is ever handed over.
    """
    places, count = jnp.arange(size), trains.sum()
    return jnp.nonzero(trains, size=size)[0][places % jnp.maximum(count, 1)], places < count


class _OnRows(FoldScorer):
    data: TrainingSet
    splits: Splits
    loss: Loss

    def gather(self, fold: Array, size: int) -> TrainingSet:
        rows, real = training_rows(self.splits.trains(fold), size)
        return TrainingSet(self.data.x[rows], self.data.y[rows], self.data.weights[rows] * real)

    def held(self, fold: Array) -> Array:
        rows = self.splits.held[fold]
        return jnp.where(rows == UNUSED, rows[0], rows)

    def judge(self, fold: Array, predictions: Array, train_error: Array, status: Array, done: Array) -> Scores:
        rows = self.held(fold)
        weights = self.data.weights[rows] * (self.splits.held[fold] != UNUSED)
        error = jax.vmap(lambda output: mean_loss(self.loss(output, self.data.y[rows]), weights))(predictions)
        status = adopt.with_overflow(status, predictions, self.loss.classifies)
        return Scores(error, train_error.astype(float), status, predictions, done)


class _ByShortcut(_OnRows):
    """Any of a model's shortcuts, with every row as a test point."""

    way: Shortcut
    size: int

    def __call__(self, keys: PRNGKeyArray, folds: Array) -> Scores:
        if self.way.pooled:
            outcome = self.way(keys, None, None, jax.vmap(self.splits.trains)(folds) * self.data.weights[None])
        else:
            outcome = self.way(keys, *jax.vmap(lambda fold: self.gather(fold, self.size))(folds))

        def score(fold: Array, values: Array, *rest: Array) -> Scores:
            rows, readout = self.held(fold), self.way.readout
            return self.judge(fold, values[:, rows] if readout is None else values @ readout[rows].T, *rest)

        return jax.vmap(score)(folds, *outcome)


class _ByTraining(_OnRows):
    """`train` and `apply`, for any model."""

    cells: Cells
    dtype: str
    sizes: tuple[int, ...]
    """A fold is padded to the first of these that holds its training rows."""

    def __call__(self, keys: PRNGKeyArray, folds: Array) -> Scores:
        branches = [functools.partial(self.score, size) for size in self.sizes]
        if len(branches) == 1:
            return jax.vmap(branches[0])(keys, folds)

        def score(line: tuple[PRNGKeyArray, Array]) -> Scores:
            return jax.lax.switch((self.splits.trains(line[1]).sum() > np.array(self.sizes)).sum(), branches, *line)

        return jax.lax.map(score, (keys, folds))  # under vmap, every fold would run every branch

    def score(self, size: int, key: PRNGKeyArray, fold: Array) -> Scores:
        plain = Plain(self.cells, self.data.x[self.held(fold)], self.loss, self.dtype)
        outcome = plain(key[None], *(array[None] for array in self.gather(fold, size)))
        return self.judge(fold, *(array[0] for array in outcome))


class _Lazy(Sequence[FoldJob]):
    """Preparing a fallback can cost more than the whole fast path, so it waits until a fold needs it."""

    def __init__(self, first: FoldJob, rest: Callable[[], list[FoldJob]]) -> None:
        self._first, self._rest = first, functools.cache(rest)

    def __getitem__(self, index: Any) -> Any:
        return self._first if index == 0 else [self._first, *self._rest()][index]

    def __len__(self) -> int:
        return 1 + len(self._rest())


def fold_tasks(
    models: Sequence[Model],
    data: TrainingSet,
    splits: Splits,
    loss: Loss,
    dtype: str,
    classes: Any,
    predict: bool,
    functions: Sequence[Any],
) -> Iterator[tuple[list[int], Sequence[FoldJob]]]:
    """The positions of each block of cells, and its jobs, fastest first."""
    sizes = np.unique((splits.owners != UNUSED).sum(axis=1)[splits.layout] - (splits.held != UNUSED).sum(axis=1))
    x, y, weights = map(np.asarray, data)
    setting = Setting(x, y, weights, True, int(sizes[-1]), x, loss, dtype, classes, folded=True)

    def job(scorer: FoldScorer) -> FoldJob:
        return FoldJob(scorer, len(splits.layout), predict, users_code=keys_of(functions))

    def general(cells: list[Model], shortcuts: list[Shortcut] | None = None) -> list[FoldJob]:
        ways = cells[0].shortcuts(cells, setting) if shortcuts is None else shortcuts
        padded_to = tuple(sizes[-1:].tolist() if cells[0].heeds_weights else sizes.tolist())
        fast = (_ByShortcut(data, splits, loss, way, setting.n_train) for way in ways)
        return list(map(job, itertools.chain(fast, [_ByTraining(data, splits, loss, Cells(cells), dtype, padded_to)])))

    rest, families = [], alike([model.family() for model in models])
    check_programs(len({signature(models[family[0]].family()) for family in families}))
    for family in families:
        for part in sharing(models, family):
            cells = [models[position] for position in part]
            if (scorer := cells[0].fold_scorer(cells, setting, splits, predict)) is None:
                rest += part
            else:
                yield part, _Lazy(job(scorer), functools.partial(general, cells))
    for block in blocks([models[position] for position in rest], setting, dtype):
        part = [rest[i] for i in block.positions]
        yield part, general([models[position] for position in part], block.ways[:-1])
