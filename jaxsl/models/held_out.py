"""Folds as a model sees them, and the contract for scoring a grid on many folds at once."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

UNUSED = -1


class Splits(NamedTuple):
    """Fold `f` reads the line `owners[layout[f]]`. It holds out the rows marked `f`, and trains on the other used rows.

    So the folds of one partition share a line, and leave-one-out needs nothing of size n x n.
    """

    owners: Int[Any, "layouts n"]
    layout: Int[Any, " folds"]
    held: Int[Any, "folds most"]
    """The rows that each fold holds out, padded with `UNUSED`."""

    def trains(self, fold: Any) -> Bool[Any, " n"]:
        owners = self.owners[self.layout[fold]]
        return (owners != fold) & (owners != UNUSED)


class Scores(NamedTuple):
    """Every cell fitted to every fold of a chunk."""

    error: Float[Array, "folds cells"]
    train_error: Float[Array, "folds cells"]
    status: Int[Array, "folds cells"]
    predictions: Float[Array, "folds cells most *K"] | None
    """The output of `apply` on the held-out rows. It may be left out if the study has not asked for it."""
    done: Bool[Array, " folds"]
    """False for a fold on which this way of fitting cannot vouch for its answer."""


class FoldScorer(eqx.Module):
    """Scores several cells on a chunk of folds, with the answers that `train` and `apply` would give."""

    @abc.abstractmethod
    def __call__(self, keys: PRNGKeyArray, folds: Int[Array, " folds"]) -> Scores: ...

    def stand_in(self) -> tuple[Any, Any, Any] | None:
        """A few rows `(x, y, weights)` to which each cell has the same fit, and the same error, as to all rows."""
        return None
