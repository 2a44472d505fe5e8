"""The job of a bias-variance study: draw training sets, fit a block of cells, and tally their predictions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxsl.engine.job import Job, streams
from jaxsl.engine.tallies import CoMoments, Largest, Moments, Tallies, Total, aligned
from jaxsl.models.adopt import with_overflow
from jaxsl.models.base import Outcome, Shortcut, mean_loss
from jaxsl.solvers.status import Status
from jaxsl.sources.base import RowSource, Source, TestSet
from jaxsl.studies.shared.losses import Loss
from jaxsl.studies.shared.sampling import counts_of, draw


class Fits(NamedTuple):
    values: Array
    train_error: Array
    status: Array
    scored: Bool[Array, "sets points"] | None
    """Out of bag, the points that each training set left out."""


def fit_chunk(way: Shortcut, source: Source, keys: PRNGKeyArray) -> tuple[Outcome, Array | None]:
    """Fit the training sets of these replicates. For a source of rows, also say how often each was drawn."""
    input_keys, _, learner_keys = jax.vmap(streams)(keys)
    if not isinstance(source, RowSource):
        return way(learner_keys, *jax.vmap(lambda key: draw(source, key))(keys)), None
    rows, (x, y, weights) = jax.vmap(source.rows)(input_keys), source.pool
    counts = counts_of(rows, len(x))
    if way.pooled:
        return way(learner_keys, rows, None, counts * weights[None]), counts
    return way(learner_keys, x[rows], y[rows], weights[rows]), counts


class Predictions(Job):
    """Tallies, for each cell, the moments of its predictions at each test point.

    `predictions` has the axes `(cells, points, *classes)`, and `worst` holds the fit of largest test error.
    """

    way: Shortcut
    source: Source
    test: TestSet
    loss: Loss
    excluded: Bool[Any, " statuses"]

    def __call__(self, keys: PRNGKeyArray, numbers: Array) -> tuple[Fits, Array]:
        outcome, counts = fit_chunk(self.way, self.source, keys)
        scored = counts == 0 if self.test.out_of_bag and counts is not None else None
        status = with_overflow(outcome.status, outcome.predictions, self.loss.classifies)
        return Fits(self.values(outcome.predictions), outcome.train_error, status, scored), outcome.done

    def values(self, predictions: Array) -> Array:
        return predictions if self.way.readout is None else predictions @ self.way.readout.T

    def usable(self, fits: Fits, used: Array) -> Bool[Array, "sets cells"]:
        return used[:, None] & ~self.excluded[fits.status]

    def tally(self, outputs: Fits, used: Array, numbers: Array) -> Tallies:
        usable = self.usable(outputs, used)
        return {
            "status": Total.of(jax.nn.one_hot(outputs.status, len(Status)), used),
            "train_error": Moments.of(outputs.train_error, usable),
            **self.tally_values(outputs, usable, numbers),
        }

    def tally_values(self, fits: Fits, usable: Array, numbers: Array) -> Tallies:
        encoded, counted = self.loss.encode(fits.values), usable
        kept = encoded
        if fits.scored is not None:
            counted = usable[:, :, None] & fits.scored[:, None]
            kept = jnp.where(aligned(fits.scored[:, None], encoded), encoded, jnp.nan)
        return {
            "predictions": Moments.of(encoded, counted),
            "worst": Largest.of(self.test_error(fits), kept, numbers, usable),
        }

    def test_error(self, fits: Fits) -> Float[Array, "sets cells"]:
        weights = self.test.weights[None, None] * (1 if fits.scored is None else fits.scored[:, None])
        return mean_loss(
            self.loss.expected(fits.values, self.test.target[None, None], self.test.noise[None, None]), weights
        )


class Coefficients(Predictions):
    """The same tallies for a linear model, from the moments of k coefficients in place of many predictions.

    The predictions of every fit lie in the span of k orthonormal columns, and a fit is tallied by its coordinates
    there. Distances are kept, so nothing is lost to cancellation.
    """

    span: Float[Any, "points k"]
    to_span: Float[Any, "k k"]
    target: Float[Array, " k"]
    floor: float
    """The test error of the best function in the span."""

    def values(self, predictions: Array) -> Array:
        return predictions @ self.to_span.T

    def test_error(self, fits: Fits) -> Float[Array, "sets cells"]:
        return ((fits.values - self.target[None, None]) ** 2).sum(axis=-1) / len(self.span) + self.floor

    def tally_values(self, fits: Fits, usable: Array, numbers: Array) -> Tallies:
        return {
            "predictions": CoMoments.of(fits.values, usable),
            "worst": Largest.of(self.test_error(fits), fits.values, numbers, usable),
        }

    def finish(self, tallies: Tallies) -> Tallies:
        (n, mean, products), worst, span = tallies["predictions"], tallies["worst"], np.asarray(self.span)
        pairs = (span[:, :, None] * span[:, None]).reshape(len(span), -1)
        squares = np.maximum(products.reshape(-1, pairs.shape[1]) @ pairs.T, 0).reshape(*mean.shape[:-1], -1)
        return tallies | {
            "predictions": Moments(n, mean @ span.T, squares),
            "worst": worst._replace(values=worst.values @ span.T),
        }


def prediction_job(way: Shortcut, source: Source, test: TestSet, loss: Loss, excluded: np.ndarray) -> Predictions:
    common = way, source, test, loss, excluded
    if way.readout is None or test.out_of_bag or np.ptp(test.weights) or not np.isfinite(way.readout).all():
        return Predictions(*common)
    points, k = way.readout.shape
    if k > min(points // 3, 48):  # k^2 products would cost more than the predictions
        return Predictions(*common)
    span, to_span = np.linalg.qr(way.readout)
    target = span.T @ test.target
    return Coefficients(*common, span, to_span, target, float(np.mean((test.target - span @ target) ** 2 + test.noise)))
