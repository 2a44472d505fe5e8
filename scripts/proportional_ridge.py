"""Ridge as rows and columns grow in proportion, against its limit (Hastie, Montanari, Rosset and Tibshirani, 2022)."""

import numpy as np
from gallery import log_axis, options, picture

import jaxsl as sl

run = options(__doc__)
PENALTY, NOISE_SD = 0.1, 0.5  # l2 is PENALTY times the rows
sizes, ratios = ([48], [0.5]) if run.tiny else ([4, 16, 64], [0.25, 0.5, 1, 2, 4])


def limit(ratio: np.ndarray | float) -> dict[str, np.ndarray]:
    """For `ratio` columns per row and `||beta|| = 1`, from the Marchenko-Pastur law of the eigenvalues `s` of X'X/n."""
    b = 1 - ratio + PENALTY
    root = np.sqrt(b**2 + 4 * ratio * PENALTY)
    m1 = 2 / (b + root)  # the mean of 1 / (s + PENALTY)
    m2 = m1 * (1 + ratio * m1) / root  # the mean of its square
    bias2, given_inputs = (PENALTY * m1) ** 2, PENALTY**2 * m2
    from_noise = NOISE_SD**2 * ratio * (m1 - PENALTY * m2)
    return {"bias2": bias2, "variance": given_inputs - bias2 + from_noise, "bias2 given inputs": given_inputs}


def study_of(shapes: list[tuple[int, int]]) -> sl.Study:
    grid = {("n_train", "n_features", "l2"): [(rows, columns, PENALTY * rows) for rows, columns in shapes]}
    source = sl.problems.linear(noise_sd=NOISE_SD, n_test=1000 if run.tiny else 2000)
    return sl.bias_variance(sl.LinearRegression(intercept=False), source, grid=grid, replicates=64 if run.tiny else 256)


growing = study_of([(rows, 2 * rows) for rows in sizes])
widening = study_of([(48, round(48 * ratio)) for ratio in ratios])
print(growing, limit(2), widening, limit(np.array(ratios)), sep="\n\n")

with picture(run.folder / "proportional_ridge.png", 2) as (left, right):
    every = np.linspace(0, max(ratios), 200)
    for name, term, color in ("bias²", "bias2", "#0072B2"), ("variance", "variance", "#E69F00"):
        left.axhline(limit(2)[term], color=color, label=f"{name}, limit")
        right.plot(every, limit(every)[term], color=color, label=f"{name}, limit")
        for ax, x, study in (left, sizes, growing), (right, ratios, widening):
            spread = 2 * np.hypot(getattr(study.stderr, term), getattr(study.test_stderr, term))
            ax.errorbar(x, getattr(study, term), spread, fmt="o", markersize=4, color=color, label=f"{name}, simulated")
    right.plot(
        every, limit(every)["bias2 given inputs"], ":", color="#0072B2", label="the paper's bias, given the inputs"
    )
    log_axis(left, "rows", sizes)
    left.set(ylabel="squared loss (± 2 standard errors)", ylim=(0, 0.6), title="Twice as many columns as rows")
    right.set(xlabel="columns per row", ylim=(0, 0.8), title="48 rows")
