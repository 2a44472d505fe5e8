"""The coverage of 95% intervals that ignore the selection of a column, beside those of least squares."""

import numpy as np
from gallery import options, picture
from scipy.stats import norm

import jaxsl as sl

run = options(__doc__)
np.set_printoptions(suppress=True)
LEVEL, ROWS, INPUTS = 0.95, 200, 10
widths, effects, replicates = ([INPUTS], [1.0], 4000) if run.tiny else ([2, 5, 10], np.arange(6.0), 10_000)


def limit(effect: float) -> float:
    """For many rows, the coverage of a slope of `effect` standard errors, given that it beat the useless inputs."""
    error = norm.ppf((np.arange(100_000) + 0.5) / 100_000)  # of its estimate, in standard errors
    wins = (2 * norm.cdf(abs(effect + error)) - 1) ** (INPUTS - 1)
    return np.average(abs(error) < norm.ppf((1 + LEVEL) / 2), weights=wins)


# For one column, a forward search is the search of all subsets.
models = {"least squares": sl.LinearRegression(), "best single input": sl.BestSubset(1, search="forward")}
noise = sl.problems.linear(30, signal=0.0)
useless = sl.estimator_study(models, noise, grid={"n_features": widths}, level=LEVEL, replicates=replicates)
slopes = [np.eye(INPUTS)[0] * effect / np.sqrt(ROWS) for effect in effects]
source = sl.problems.linear(ROWS, coef=slopes[0])
one_real = sl.estimator_study(models, source, grid={"coef": slopes}, level=LEVEL, replicates=replicates)

with picture(run.folder / "coverage_after_selection.png", 2) as (left, right):
    every_width, every_effect = np.arange(1, max(widths) + 1), np.linspace(0, max(effects), 61)
    left.plot(every_width, LEVEL**every_width, color="#E69F00", label="0.95 to the power of the inputs")
    right.plot(every_effect, list(map(limit, every_effect)), color="#E69F00", label="limit for many rows")
    for ax, x, study in (left, widths, useless), (right, effects, one_real):
        ax.axhline(LEVEL, color="grey", linestyle=":", label="promised")
        for i, (name, color) in enumerate(zip(models, ["#0072B2", "#E69F00"], strict=True)):
            coverage, stderr = study.coverage[i, :, 0], study.stderr.coverage[i, :, 0]
            print(name, np.column_stack([x, coverage, stderr]).round(4), sep="\n")
            ax.errorbar(x, coverage, 2 * stderr, fmt="o", markersize=4, color=color, label=name)
        ax.set(ylim=(0.5, 1))
    left.set(xlabel="inputs", xticks=widths, title="No input matters, 30 rows")
    left.set(ylabel="coverage of the first slope (± 2 standard errors)")
    right.set(xlabel="its true slope, in standard errors", title=f"The first of {INPUTS} inputs matters, {ROWS} rows")
print("limit", np.round([limit(effect) for effect in effects], 4))
