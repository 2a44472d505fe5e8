"""The lasso against ridge on a dense and a sparse truth (James, Witten, Hastie and Tibshirani, figures 6.8 and 6.9)."""

import numpy as np
from gallery import options, picture

import jaxsl as sl

run = options(__doc__)
ROWS, INPUTS, NOISE_SD = 50, 45, 0.5
steps, replicates = (7, 64) if run.tiny else (41, 2048)

# Both truths have ||beta|| = 1, shared equally among the inputs that matter.
truths = {
    name: sl.problems.linear(ROWS, coef=(np.arange(INPUTS) < used) / np.sqrt(used), noise_sd=NOISE_SD, n_test=2000)
    for name, used in [("dense", INPUTS), ("sparse", 2)]
}
lasso = sl.bias_variance(
    sl.LinearRegression(), truths, grid={"l1": np.geomspace(0.2, 200, steps)}, replicates=replicates
)
ridge = sl.bias_variance(
    sl.LinearRegression(), truths, grid={"l2": np.geomspace(0.5, 5e3, steps)}, replicates=replicates
)
print(lasso, ridge, sep="\n\n")

# The two penalties have different units, so the share of the training labels' variance that is explained compares them.
label_variance = (1 + NOISE_SD**2) * (ROWS - 1) / ROWS
TERMS = ("error", "error", "black"), ("bias²", "bias2", "#0072B2"), ("variance", "variance", "#E69F00")
with picture(run.folder / "lasso_and_ridge.png", 2) as axes:
    for i, ax in enumerate(axes):
        for method, study, style in ("lasso", lasso, "-"), ("ridge", ridge, "--"):
            explained = 1 - study.train_error[i] / label_variance
            for name, term, color in TERMS:
                ax.plot(explained, getattr(study, term)[i], style, color=color, label=f"{method}: {name}")
        ax.set(xlabel="R² on the training set (the penalty falls to the right)", ylim=(0, 1.65))
        ax.legend(frameon=False, fontsize=9, ncols=2, loc="upper center")
    axes[0].set(ylabel="squared loss", title=f"All {INPUTS} inputs matter")
    axes[1].set(title=f"2 of the {INPUTS} inputs matter")
