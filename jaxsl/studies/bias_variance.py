"""The bias-variance study."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np

from jaxsl.core.precision import check_dtype, full_precision, refuse_tracers
from jaxsl.engine.tallies import Tallies, take
from jaxsl.models.base import Model
from jaxsl.solvers.status import Status
from jaxsl.sources.base import RowSource
from jaxsl.studies.design import Design
from jaxsl.studies.predictions import prediction_job
from jaxsl.studies.run import Plan, Record
from jaxsl.studies.sampling import explain_tracing
from jaxsl.studies.study import Study


def bias_variance(
    model: Any,
    source: Any,
    *,
    grid: Mapping[str, Any] | None = None,
    replicates: int = 1000,
    loss: str | None = None,
    seed: int = 0,
    dtype: str = "float64",
    chunk_size: int | None = None,
    exclude: Collection[str] = ("diverged", "singular"),
    progress: bool | None = None,
) -> Study:
    """Split a model's error into squared bias, variance and noise, by fitting it to many training sets.

    Every cell sees the same training sets, so differences between cells are paired.

    Args:
        model: A model, or a dict of models by name.
        source: A source of training sets, or a dict of sources by name.
        grid: Maps fields of the model, its basis, its solver or the source to their values. A dotted path such as
            `"solver.tol"` settles an ambiguous name.
        replicates: The number of training sets.
        loss: `"squared"` for a regressor. For a classifier, `"zero_one"` (the default), `"log"` or `"brier"`.
        seed: Replicate `i` draws from `fold_in(key(seed), i)` alone.
        dtype: The precision of the fits. Data are drawn, and moments kept, in float64 either way.
        chunk_size: The most replicates to compute at once. It changes the result only by rounding.
        exclude: Fits with these statuses are left out, and counted.
        progress: Show a progress bar. By default, in a terminal or notebook when the run is long.

    >>> import jaxsl as sl
    >>> model = sl.LinearRegression(basis=sl.Polynomial(1))
    >>> sl.bias_variance(model, sl.problems.sine(n_train=40), grid={"degree": [0, 1, 3]}).best
    {'degree': 3}
    """
    refuse_tracers(model, source, grid, seed)
    plan = Plan(replicates, seed, chunk_size, progress)
    excluded = _excluded(exclude)
    with full_precision(), explain_tracing():
        design = Design(model, source, grid, loss, check_dtype(dtype), plan.seed, excluded)
        tasks, owners = [], []
        for s, case in enumerate(design.cases):
            _warn_of_moved_peak(case.source, case.models, case.setting.x.shape[1])
            for block in design.blocks(case):
                tasks.append([prediction_job(way, case.source, case.test, design.loss, excluded) for way in block.ways])
                owners.append((s, block.positions))

        def collect(parts: list[Tallies]) -> list[Tallies]:
            mine = [
                [(cells, part) for (s, cells), part in zip(owners, parts, strict=True) if s == i]
                for i in range(len(design.cases))
            ]
            return [_in_cell_order(blocks) for blocks in mine]

        record = plan.execute(tasks, collect, Record("bias_variance", design.settings(), design.arrays()))
    return Study(record, design)


def _excluded(exclude: Any) -> np.ndarray:
    names = [exclude] if isinstance(exclude, str) else list(exclude or ())
    if unknown := [name for name in names if name not in list(Status)]:
        raise ValueError(f"exclude must list statuses among {', '.join(Status)}; got {unknown[0]!r}.")
    return np.array([status in names for status in Status])


def _in_cell_order(blocks: list[tuple[list[int], Tallies]]) -> Tallies:
    if len(blocks) == 1:
        return blocks[0][1]
    joined = jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), *(tallies for _, tallies in blocks))
    return take(joined, (slice(None), np.argsort([cell for cells, _ in blocks for cell in cells])))


def _warn_of_moved_peak(source: Any, models: list[Model], n_inputs: int) -> None:
    if not isinstance(source, RowSource) or (distinct := source.distinct_rows) is None:
        return
    for p in {model.n_coefficients(n_inputs) for model in models}:
        if p is not None and 0.75 * distinct <= p <= 1.1 * source.size:
            message = (
                f"A bootstrap of {source.size} rows holds only about {distinct:.0f} distinct ones, near this model's "
                f"{p} coefficients. The variance peak has moved from {source.size} coefficients to about {distinct:.0f}, so "
                "the variance here is not that of fresh data. Use scheme='subsample' or 'disjoint', or a simulation."
            )
            warnings.warn(message, stacklevel=3)
            return
