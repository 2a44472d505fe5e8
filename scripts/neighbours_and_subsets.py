"""Nearest neighbours and best subsets under squared and zero-one loss (Hastie, Tibshirani and Friedman, figure 7.3)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from gallery import options, picture

import jaxsl as sl

run = options(__doc__)
ROWS = 80
# Odd k avoids tied votes, which would make the zero-one terms zigzag.
inputs, ks, sizes = (10, [1, 8, ROWS], [0, 10]) if run.tiny else (20, range(1, 50, 2), range(1, 21))


def uniform(key: jax.Array, n: int) -> jax.Array:
    return jax.random.uniform(key, (n, inputs))


def under_both_losses(model: type, label: Callable, grid: dict, replicates: int) -> tuple[sl.Study, sl.Study]:
    """Fits the same labels, which have no noise, as numbers and as classes."""
    numbers = sl.Simulated(lambda x: 1.0 * label(x), uniform, 0.0, n_train=ROWS, n_test=1000)
    classes = sl.SimulatedClasses(lambda x: jnp.stack([~label(x), label(x)], 1), uniform, n_train=ROWS, n_test=1000)
    return (
        sl.bias_variance(model(1), numbers, grid=grid, replicates=replicates),
        sl.bias_variance(model(1, task="classification"), classes, grid=grid, replicates=replicates),
    )


neighbours = under_both_losses(sl.NearestNeighbors, lambda x: x[:, 0] > 0.5, {"k": ks}, 64 if run.tiny else 256)
subsets = under_both_losses(sl.BestSubset, lambda x: x[:, :10].sum(1) > 5, {"size": sizes}, 64)
print(*neighbours, *subsets, sep="\n\n")

with picture(run.folder / "neighbours_and_subsets.png", 2, rows=2) as axes:
    for column, name, studies in zip(
        axes.T, ["Nearest neighbours", "Best subsets"], [neighbours, subsets], strict=True
    ):
        for ax, loss, study in zip(column, ["squared", "zero-one"], studies, strict=True):
            study.plot(terms=["error", "bias2", "variance"], ax=ax)
            ax.set(title=f"{name}, {loss} loss", xscale="linear", yscale="linear", ylim=(0, 0.42))
            ax.locator_params("x", integer=True)
