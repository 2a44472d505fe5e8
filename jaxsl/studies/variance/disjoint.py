"""Replicates that are each a partition of the rows into training sets.

Sets that share no row are independent samples, so the sample variance within a partition is unbiased. Sets of
different partitions overlap, so their variance is not.
"""

from collections.abc import Hashable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Key, PRNGKeyArray

from jaxsl.base.fitter import Fitter
from jaxsl.base.source import pool_of, sets_per_replicate
from jaxsl.base.status import Status
from jaxsl.decision.losses import LOSSES, Loss, Squared, ZeroOne
from jaxsl.engine.job import Keys
from jaxsl.engine.tallies import Largest, Moments, Tallies, Total
from jaxsl.plan import probes
from jaxsl.plan.cells import Cell
from jaxsl.plan.jobs import Drawn
from jaxsl.sources.padded import Rows
from jaxsl.studies.variance.predictions import Outputs, Predictions, prediction_job


def _several(key: PRNGKeyArray, count: int) -> Key[Array, " count"]:
    """The key itself, which `replay` gives to the first set, and then others that no `split` of it yields."""
    others = jax.vmap(jax.random.fold_in, (None, 0))(key, np.arange(2**31 + 1, 2**31 + count, dtype=np.uint32))
    return jnp.concatenate([key[None], others])


class _DrawPartitions(eqx.Module):
    source: Any
    users_code: Hashable = eqx.field(static=True)

    def __call__(self, keys: Keys) -> Drawn:
        rows = jax.vmap(self.source.partition)(keys.inputs).reshape(-1, self.source.size)
        learner = jax.vmap(_several, (0, None))(keys.learner, self.source.sets).reshape(-1)
        return Drawn(Keys(learner, learner, learner), Rows(rows))  # only the learner has yet to use its key


class Partitions(Predictions):
    """Tallies each partition's mean prediction and sample variance, on a last axis of two. Its training and test
    errors are stacked likewise.

    A partition is left out whole if any of its fits is.
    """

    def __call__(self, drawn: Drawn, numbers: Array) -> tuple[Outputs, Array]:
        fits = self.fit_several(drawn, self.loss.classifies)
        predictions = jnp.asarray(fits.predictions)
        test_error = jax.vmap(self.test_error)(Outputs(predictions, fits.train_error, fits.status, None))
        errors = jnp.stack([fits.train_error, test_error], axis=-1).mean(axis=1)
        encoded = self.loss.encode(predictions).astype(float)
        values = jnp.stack([encoded.mean(axis=1), encoded.var(axis=1, ddof=1)], axis=-1)
        return Outputs(values, errors, fits.status, None), fits.accepted.all(axis=1)

    def usable(self, outputs: Outputs, used: Array) -> Bool[Array, "partitions cells"]:
        return used[:, None] & ~self.excluded[outputs.status].any(axis=1)

    def tally(self, outputs: Outputs, used: Array, numbers: Array) -> Tallies:
        usable = self.usable(outputs, used)
        train_error, test_error = jnp.moveaxis(outputs.train_error, -1, 0)
        return {
            "status": Total.of(jax.nn.one_hot(outputs.status, len(Status)).sum(axis=1), used),
            "train_error": Moments.of(train_error, usable),
            "predictions": Moments.of(outputs.values, usable),
            "worst": Largest.of(test_error, outputs.values, numbers, usable),
        }


class WithinPartitions:
    """A loss's split, from the tallies of `Partitions`."""

    squares_the_mean = False  # its bias is the difference of two plain means over partitions

    def __init__(self, loss: Loss, sets: int) -> None:
        self.loss, self.sets, self.jumps = loss, sets, loss.jumps

    def _of_all_fits(self, moments: Moments) -> Moments:
        n, mean, within = moments.n[..., 0], moments.mean[..., 0], moments.mean[..., 1]
        between = np.nan if moments.squares is None else moments.squares[..., 0]
        return Moments(self.sets * n, mean, self.sets * between + (self.sets - 1) * n * within)

    def split(self, moments: Moments, target: np.ndarray, noise: np.ndarray) -> dict[str, np.ndarray]:
        terms = self.loss.split(self._of_all_fits(moments), target, noise)
        if not isinstance(self.loss, Squared | ZeroOne):
            return terms
        prefix, scale = ("kohavi_wolpert_", 0.5) if isinstance(self.loss, ZeroOne) else ("", 1)
        variance = scale * self._over_classes(moments.mean[..., 1])
        bias2 = terms["error"] - variance - terms[f"{prefix}noise"]
        return terms | {f"{prefix}variance": variance, f"{prefix}bias2": bias2}

    def split_jumps(self, moments: Moments, target: np.ndarray, noise: np.ndarray) -> dict[str, np.ndarray]:
        return self.loss.split_jumps(self._of_all_fits(moments), target, noise)

    def central(self, moments: Moments) -> np.ndarray:
        return self.loss.central(self._of_all_fits(moments))

    def share(self, encoded: np.ndarray, moments: Moments) -> np.ndarray:
        if isinstance(self.loss, Squared):
            return self._over_classes(encoded[..., 1] / moments.n[..., 0])
        return self.sets * self.loss.share(encoded[..., 0], self._of_all_fits(moments))

    def _over_classes(self, values: np.ndarray) -> np.ndarray:
        return values.sum(axis=-1) if self.loss.classifies else values


def study_job(fitter: Fitter, cell: Cell, loss: Loss, excluded: np.ndarray, diversity: bool = False) -> Predictions:
    test, sets = cell.test._replace(x=None), sets_per_replicate(cell.source)
    fields: dict[str, Any] = dict(loss=loss, excluded=excluded, pool=pool_of(cell.source))
    if sets == 1:
        return prediction_job(fitter, test, draws=cell.draws, tallies_diversity=diversity, **fields)
    draws = (_DrawPartitions(cell.source, probes.keys_of(cell.functions[:1])),)
    return Partitions(fitter, test, draws=draws, sets_per_replicate=sets, **fields)


def splitters(settings: dict[str, Any], n_sources: int) -> list[Any]:
    """For each setting of the source, what turns its tallies into terms."""
    loss = LOSSES[settings["loss"]]
    return [loss if sets == 1 else WithinPartitions(loss, sets) for sets in settings.get("sets", [1] * n_sources)]


def disjoint_notes(settings: dict[str, Any]) -> list[str]:
    if max(settings.get("sets", [1])) == 1:
        return []
    note = "With scheme='disjoint', a replicate is one partition of the rows, and each of its training sets is a fit. "
    if isinstance(LOSSES[settings["loss"]], Squared):
        return [note + "The variance is taken within partitions, so it is unbiased for this training size."]
    remedy = "details['kohavi_wolpert_variance'] or " * (settings["loss"] == "zero_one")
    return [
        note + "This loss measures variance from the central prediction of all partitions, which overlap, so scatter "
        f"is understated as with subsamples. For an unbiased variance, use {remedy}loss='brier'."
    ]
