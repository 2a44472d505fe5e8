"""LDA, QDA, the nearest mean and Gaussian naive Bayes, for many weightings of the same rows.

Class `k` scores `log prior - (x - mean)' S^-1 (x - mean) / 2 - log det(S) / 2`. Its count, mean and covariance `S` are
linear in the rows' weights, so a chunk's moments are one matrix product, and its scores on all rows another. The rows
are centred on their class's mean and whitened once, so that a typical `S` is near the identity and loses few digits.

They apply to resamples and folds, if the pool's covariance is far from singular and a table of products would pay.
They decline a training set whose `S` is ill-conditioned, or that has too few rows for `ddof`.
"""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxsl.base.classifier import class_count
from jaxsl.base.fitter import Fits, Fitter, Survey, fast_path
from jaxsl.base.probabilities import log_probabilities
from jaxsl.base.status import Status
from jaxsl.base.training_sets import TrainingSets
from jaxsl.data.arrays import error_of, mean_loss
from jaxsl.learners.generative.categories import log_or_never
from jaxsl.learners.generative.discriminants import LDA, QDA, NearestMean
from jaxsl.learners.generative.gaussian import nearness_to_singular
from jaxsl.learners.generative.naive_bayes import NaiveBayes
from jaxsl.runtime.precision import condition_limit
from jaxsl.runtime.pytrees import cast
from jaxsl.solvers.gram import MAX_TABLE, Grams, GramTable, grams_of, worth_pooling
from jaxsl.solvers.normal import nonzero
from jaxsl.solvers.whitening import solve_checked, whitener


class _Metric(NamedTuple):
    """What shrinkage and the condition number need to know of the coordinates `x @ mix`."""

    identity: Float[Any, "d d"]
    """The user's identity matrix."""
    trace: Float[Any, "d d"]
    """Its inner product with a covariance is the user's trace, over d."""
    typical: Float[Any, "cells d"]
    """The shrunk variances of the reference sample."""
    max_condition: Any

    def shrink(self, covariance: Array, removed: Array, shrinkage: Array | None) -> tuple[Array, Array]:
        """Each cell's covariance, and the sizes that its rounding is relative to.

        Centring has `removed` this much from the diagonals.
        """
        if shrinkage is not None:
            share, size = shrinkage[:, None, None], (covariance * self.trace[None]).sum(axis=(1, 2), keepdims=True)
            covariance, removed = (
                (1 - share) * covariance + share * size * self.identity[None],
                (1 - share[:, 0]) * removed,
            )
        return covariance, jnp.maximum(jnp.diagonal(covariance, axis1=1, axis2=2) + removed, self.typical)


class _Discriminant(Fitter):
    y: Int[Array, " n"]
    log_priors: Float[Array, "cells K"] | None
    ddof: Float[Array, " cells"]
    shrinkage: Float[Array, " cells"] | None
    loss: Callable[[Array, Array], Array]
    counts_votes: bool
    needs_probabilities: bool

    def __call__(self, sets: TrainingSets) -> Fits:
        weights = sets.pool_weights()
        counts, scores, accepted = self.fit(weights.astype(self.ddof.dtype))
        n, votes = len(self.y), self.counts_votes
        logits = log_or_never(counts)[:, None]
        if self.log_priors is not None:
            logits = jnp.where(counts[:, None] > 0, self.log_priors[None], -jnp.inf)
        # Under zero-one loss only the largest score matters, so those of the training rows are not normalised.
        if counts.shape[1] == 2 and votes:
            signs, lead = np.array([-1, 1], scores.dtype).reshape(1, 1, 1, 2), logits[..., 1:] - logits[..., :1]
            margins = jnp.split(scores[:, :, 0], [n], axis=2)
            fitted, output = (jnp.minimum((margin + lead)[..., None] * signs, 0) for margin in margins)
            errors = mean_loss(self.loss(fitted, self.y[None, None]), weights[:, None])
        else:
            output = jnp.pad(scores, ((0, 0), (0, 0), (1, 0), (0, 0))).mT + logits[:, :, None]
            fitted, output = output[:, :, :n], output[:, :, n:]
            of_cells = jax.vmap(lambda one, weights: error_of(self.loss, one, self.y, weights), (0, None))
            errors = jax.vmap(of_cells)(fitted if votes else log_probabilities(fitted), weights)
        output = log_probabilities(output) if self.needs_probabilities else output
        status = jnp.broadcast_to(Status.MISSING_CLASS.where((counts == 0).any(axis=1))[:, None], output.shape[:2])
        return Fits(output, errors, status, accepted)

    @abc.abstractmethod
    def fit(self, weights: Array) -> tuple[Float[Array, "sets K"], Float[Array, "sets cells K-1 rows"], Array]:
        """The classes' weights; log-densities less the first class's, at the pool and test rows; and `accepted`."""


class _LinearDiscriminant(_Discriminant):
    """All classes have one covariance, so the scores are linear in the inputs."""

    by_class: Float[Array, "n K*(d+1)"]
    """Each row's 1 and its residuals, in the columns of its class."""
    pool_means: Float[Array, "K d"]
    rows: Float[Array, "d+1 rows"]
    """The pool and then the test points, each with a 1 first."""

    def fit(self, weights: Array) -> tuple[Array, Array, Array]:
        sums = (weights @ self.by_class).reshape(len(weights), len(self.pool_means), -1)
        counts = sums[:, :, 0]
        offsets = sums[:, :, 1:] / nonzero(counts)[:, :, None]
        means = self.pool_means[None] + offsets
        slopes, accepted = self.solve(weights, counts, offsets, means[:, 1:] - means[:, :1])
        intercepts = -(slopes * (means[:, None, 1:] + means[:, None, :1])).sum(axis=-1, keepdims=True) / 2
        return counts, jnp.concatenate([intercepts, slopes], axis=-1) @ self.rows, accepted

    @abc.abstractmethod
    def solve(self, weights: Array, counts: Array, offsets: Array, steps: Array) -> tuple[Array, Array]:
        """Each cell's inverse covariance times the `steps` from the first class's mean to the others; and `accepted`.

        `offsets` lead from the pool's class means to the training set's.
        """


class PooledLDA(_LinearDiscriminant):
    name = "lda"

    table: Grams
    metric: _Metric

    def solve(self, weights: Array, counts: Array, offsets: Array, steps: Array) -> tuple[Array, Array]:
        def one_set(gram: Array, counts: Array, offsets: Array, steps: Array) -> tuple[Array, Array]:
            divisors = counts.sum() - (counts > 0).sum(dtype=counts.dtype) * self.ddof
            scaled = jnp.sqrt(counts)[:, None] * offsets
            # A few outer products fuse into one pass over the matrix, where a batched product would not.
            between = sum(row[:, None] * row[None] for row in scaled) if len(scaled) <= 4 else scaled.T @ scaled
            covariance = (gram - between)[None] * (1 / divisors)[:, None, None]
            removed = (scaled**2).sum(axis=0)[None] / divisors[:, None]
            covariance, sizes = self.metric.shrink(covariance, removed, self.shrinkage)
            slopes, condition = jax.vmap(solve_checked, (0, None, 0))(covariance, steps, sizes)
            return slopes, ((condition <= self.metric.max_condition) & (divisors > 0)).all()

        return jax.vmap(one_set)(self.table(weights), counts, offsets, steps)


class PooledNearestMean(_LinearDiscriminant):
    name = "nearest_mean"

    squares: Float[Array, " n"]
    max_condition: float

    def solve(self, weights: Array, counts: Array, offsets: Array, steps: Array) -> tuple[Array, Array]:
        total = counts.sum(axis=1)
        size = weights @ self.squares / total
        variance = size - (counts * (offsets**2).mean(axis=2)).sum(axis=1) / total
        slopes = (steps / variance[:, None, None])[:, None].repeat(len(self.ddof), axis=1)
        return slopes, jnp.maximum(size, 1) <= self.max_condition * variance


class PooledQDA(_Discriminant):
    """Each class has coordinates of its own, and the fields have a first axis over classes."""

    name = "qda"

    tables: GramTable
    """Of 1 and the residuals, with zeros for the rows of other classes."""
    products: Float[Array, "K pairs rows"]
    """The same products for all rows, test points included. A log-density is linear in them."""
    log_scales: Float[Array, " K"]
    """The log-determinant of each class's whitening."""
    metrics: _Metric

    def fit(self, weights: Array) -> tuple[Array, Array, Array]:
        def one_class(table: GramTable, products: Array, log_scale: Array, metric: _Metric) -> tuple[Array, ...]:
            grams = table(weights)
            forms, accepted = jax.vmap(lambda gram: self._form(gram, log_scale, metric))(grams)
            return grams[:, 0, 0], forms @ products, accepted

        counts, scores, accepted = jax.vmap(one_class)(self.tables, self.products, self.log_scales, self.metrics)
        return counts.T, jnp.moveaxis(scores[1:] - scores[:1], 0, 2), accepted.all(axis=0)

    def _form(self, gram: Array, log_scale: Array, metric: _Metric) -> tuple[Float[Array, "cells pairs"], Array]:
        """One class's log-density, as coefficients of the products of pairs of columns."""
        count, d = gram[0, 0], len(gram) - 1
        offset, divisors = gram[0, 1:] / nonzero(count), count - self.ddof
        between, scale = count * jnp.outer(offset, offset), 1 / nonzero(divisors)
        covariance = jnp.where(count > 0, gram[1:, 1:] - between, jnp.eye(d, dtype=gram.dtype))
        covariance, sizes = metric.shrink(
            covariance[None] * scale[:, None, None], jnp.outer(scale, jnp.diagonal(between)), self.shrinkage
        )
        v = whitener(covariance)
        accepted = ((sizes * (v**2).sum(axis=2)).sum(axis=1) <= metric.max_condition).all()
        affine = jnp.concatenate([-(offset[None, None] @ v), v], axis=1)
        first, second = np.triu_indices(d + 1)
        form = (affine @ affine.mT)[:, first, second] * np.where(first == second, -0.5, -1).astype(gram.dtype)[None]
        constant = log_scale + jnp.log(jnp.diagonal(v, axis1=1, axis2=2)).sum(axis=1)
        return form.at[:, 0].add(constant), accepted & ((count == 0) | (divisors > 0).all())


class PooledNaiveBayes(_Discriminant):
    name = "naive_bayes"

    by_class: Float[Array, "n K*(2d+1)"]
    """Each row's 1, its residuals and their squares, in the columns of its class."""
    pool_means: Float[Array, "K d"]
    rows: Float[Array, "2d+1 rows"]
    """1, the inputs and their squares, for the pool and then the test points. A log-density is linear in them."""
    max_condition: float

    def fit(self, weights: Array) -> tuple[Array, Array, Array]:
        n_classes, d = self.pool_means.shape
        sums = (weights @ self.by_class).reshape(len(weights), 1, n_classes, -1)
        counts, first, second = sums[..., :1], sums[..., 1 : d + 1], sums[..., d + 1 :]
        means, divisors = self.pool_means[None, None] + first / counts, counts - self.ddof[None, :, None, None]
        variances = (second - first**2 / counts) / divisors
        constants = -(means**2 / variances + jnp.log(variances)).sum(axis=-1, keepdims=True) / 2
        forms = jnp.concatenate([constants, means / variances, -0.5 / variances], axis=-1)
        # The columns have a variance of 1 in the pool. A class that is absent has NaN here, and is declined too.
        keeps_digits = jnp.maximum(second / divisors, 1) + means**2 <= self.max_condition * variances
        accepted = (keeps_digits & (divisors > 0)).all(axis=(1, 2, 3))
        return counts[:, 0, :, 0], (forms[:, :, 1:] - forms[:, :, :1]) @ self.rows, accepted


class _Pool:
    """The rows of a survey, centred on their classes' means, and the cells' hyperparameters. All NumPy."""

    def __init__(self, models: Sequence[Any], survey: Survey) -> None:
        self.dtype, n_classes = survey.dtype, class_count(models[0])
        x, y, self.weights = np.asarray(survey.x), np.asarray(survey.y), np.asarray(survey.weights)
        self.members = y[:, None] == np.arange(n_classes)[None]
        self.centre = np.average(x, axis=0, weights=self.weights)
        self.rows = np.vstack([x, survey.x_test]) - self.centre
        shares = self.members * self.weights[:, None]
        self.pool_means = shares.T @ self.rows[: len(x)] / np.maximum(shares.sum(axis=0), 1e-300)[:, None]
        self.residuals = self.rows[: len(x)] - self.pool_means[y]
        self.max_condition = condition_limit(self.dtype)
        self.shrinkage = np.array([getattr(model, "shrinkage", 0.0) for model in models], dtype=float)
        priors = [model.fixed_priors(n_classes) for model in models]
        self.fields: dict[str, Any] = dict(
            y=y.astype(np.int32),
            log_priors=None if priors[0] is None else np.log(priors).astype(self.dtype),
            ddof=np.array([getattr(model, "ddof", 0.0) for model in models], dtype=self.dtype),
            shrinkage=self.shrinkage.astype(self.dtype) if self.shrinkage.any() else None,
            loss=survey.loss,
            counts_votes=survey.counts_votes,
            needs_probabilities=survey.needs_probabilities,
        )

    def coordinates(self, weights: np.ndarray) -> tuple[np.ndarray, _Metric] | None:
        """A `mix` that whitens the least shrunk covariance of the rows so weighted, unless that is nearly singular."""
        d, least = self.rows.shape[1], self.shrinkage.min()
        covariance = (weights[:, None] * self.residuals).T @ self.residuals / max(weights.sum(), 1e-300)
        size = np.trace(covariance) / d
        shrunk = (1 - least) * covariance + least * size * np.eye(d)
        try:
            root = np.linalg.cholesky(shrunk, upper=True)
        except np.linalg.LinAlgError:
            return None
        mix = np.linalg.solve(root, np.eye(d))
        # Whatever is accepted here, `train` would not have called singular in float64.
        max_condition = min(self.max_condition, 1 / (d * nearness_to_singular(np.diagonal(shrunk), mix, self.centre)))
        if not max_condition > 2 * d:
            return None
        # Rotated so that the identity is diagonal too: more shrinkage only rescales, which Cholesky does not feel.
        rotation = np.linalg.eigh(mix.T @ mix)[1]
        mix, unmix = mix @ rotation, rotation.T @ root
        identity, share = mix.T @ mix, self.shrinkage[:, None]
        typical = (1 - share) * np.diagonal(mix.T @ covariance @ mix) + share * size * np.diagonal(identity)
        return mix, cast(_Metric(identity, unmix @ unmix.T / d, typical, np.asarray(max_condition)), self.dtype)

    def linear_fields(self, mix: np.ndarray | float) -> dict[str, Any] | None:
        """The fields of `_LinearDiscriminant`, unless the means are so far apart that linear scores would cancel."""
        pool_means = np.dot(self.pool_means, mix)
        if not (pool_means**2).sum(axis=1).max() < self.max_condition:
            return None
        by_class = self.members[:, :, None] * _with_ones(np.dot(self.residuals, mix))[:, None]
        rows = np.ascontiguousarray(_with_ones(np.dot(self.rows, mix)).T)
        arrays = dict(by_class=by_class.reshape(len(by_class), -1), pool_means=pool_means, rows=rows)
        return self.fields | cast(arrays, self.dtype)


def _with_ones(rows: np.ndarray) -> Any:
    return np.column_stack([np.ones(len(rows)), rows])


def _pool(models: Sequence[Any], survey: Survey) -> _Pool | None:
    """The pool, if it is worth visiting every row for each training set, and their squares cannot overflow."""
    (n, d), largest = survey.x.shape, max(np.abs(survey.x).max(), np.abs(survey.x_test).max())
    small = n <= 16 * survey.n_rows and n * class_count(models[0]) * (d + 1) <= MAX_TABLE
    safe = largest < np.finfo(survey.dtype).max ** 0.4
    return _Pool(models, survey) if survey.pooled and small and safe else None


@fast_path(LDA, sweeps=("priors", "shrinkage", "ddof"))
def lda_fitters(models: Sequence[Any], survey: Survey) -> list[Fitter]:
    pays = worth_pooling(len(survey.x), survey.x.shape[1], survey.n_rows, survey.replicates)
    pool = _pool(models, survey) if pays else None
    if pool is None or (found := pool.coordinates(pool.weights)) is None:
        return []
    mix, metric = found
    if (fields := pool.linear_fields(mix)) is None:
        return []
    return [PooledLDA(**fields, table=grams_of(pool.residuals @ mix, pool.dtype, survey.replicates), metric=metric)]


@fast_path(NearestMean)
def nearest_mean_fitters(models: Sequence[Any], survey: Survey) -> list[Fitter]:
    if (pool := _pool(models, survey)) is None:
        return []
    squares = (pool.residuals**2).mean(axis=1)
    variance = np.average(squares, weights=pool.weights)
    if not variance > 0 or (fields := pool.linear_fields(float(variance) ** -0.5)) is None:
        return []
    return [
        PooledNearestMean(**fields, squares=(squares / variance).astype(pool.dtype), max_condition=pool.max_condition)
    ]


@fast_path(NaiveBayes, sweeps=("priors", "ddof"))
def naive_bayes_fitters(models: Sequence[Any], survey: Survey) -> list[Fitter]:
    if models[0].categorical or (pool := _pool(models, survey)) is None:
        return []
    spreads = np.sqrt(pool.members.T * pool.weights @ pool.residuals**2 / pool.weights.sum())
    if not (spreads > 1e-10 * np.abs(pool.centre + pool.pool_means)).all():  # `train` knows what to do with a constant
        return []
    scale = np.linalg.norm(spreads, axis=0)
    residuals, rows = (np.hstack([_with_ones(z := part / scale), z**2]) for part in (pool.residuals, pool.rows))
    if not np.abs(rows).max() < np.finfo(pool.dtype).max ** 0.5:
        return []
    by_class = (pool.members[:, :, None] * residuals[:, None]).reshape(len(residuals), -1)
    arrays = cast(dict(by_class=by_class, pool_means=pool.pool_means / scale, rows=rows.T.copy()), pool.dtype)
    return [PooledNaiveBayes(**pool.fields, **arrays, max_condition=pool.max_condition)]


@fast_path(QDA, sweeps=("priors", "shrinkage", "ddof"))
def qda_fitters(models: Sequence[Any], survey: Survey) -> list[Fitter]:
    n_rows = class_count(models[0]) * (len(survey.x) + len(survey.x_test))
    if not GramTable.pays(n_rows, survey.x.shape[1] + 1, survey.replicates) or (pool := _pool(models, survey)) is None:
        return []
    classes = []
    for members, pool_mean in zip(pool.members.T, pool.pool_means, strict=True):
        if (found := pool.coordinates(pool.weights * members)) is None:
            return []
        mix, metric = found
        rows = _with_ones((pool.rows - pool_mean) @ mix)
        table = GramTable(rows[: len(members)] * members[:, None], pool.dtype)
        log_scale = np.linalg.slogdet(mix)[1].astype(pool.dtype)
        products = GramTable(rows, pool.dtype).products.T
        classes.append(dict(tables=table, products=products, log_scales=log_scale, metrics=metric))
    return [PooledQDA(**pool.fields, **jax.tree.map(lambda *parts: np.stack(parts), *classes))]
