"""Double descent of minimum-norm least squares against its exact formulas, and of random features by source."""

import numpy as np
from gallery import log_axis, options, picture

import jaxsl as sl

run = options(__doc__)
ROWS, NOISE_SD = 20, 0.5
sizes = [2] if run.tiny else [2, 6, 10, 14, 16, 17, 19, 20, 21, 23, 24, 28, 34, 48]
counts = [2] if run.tiny else [2, 4, 7, 10, 14, 17, 19, 22, 26, 34, 48]


def exact(d: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Squared bias and variance for `d` standard Gaussian inputs and `||beta|| = 1`, from inverse Wishart means."""
    seen, slack = np.minimum(ROWS / d, 1), np.abs(d - ROWS) - 1.0
    noise = np.divide(NOISE_SD**2 * np.minimum(d, ROWS), slack, out=np.full(len(d), np.inf), where=slack > 0)
    return (1 - seen) ** 2, seen * (1 - seen) + noise


model = sl.LinearRegression(intercept=False)
source = sl.problems.linear(ROWS, noise_sd=NOISE_SD, n_test=2000)
study = sl.bias_variance(model, source, grid={"n_features": sizes}, replicates=64 if run.tiny else 2048)
frame = study.to_frame()[["n_features", "bias2", "variance", "variance_stderr", "variance_test_stderr", "unreliable"]]
print(frame.assign(**dict(zip(["exact bias2", "exact variance"], exact(np.array(sizes)), strict=True))).to_string())

model = sl.LinearRegression(basis=sl.RandomFeatures(1), l2=1e-4)
source = sl.problems.linear(ROWS, n_features=5, noise_sd=NOISE_SD, n_test=200)
split = sl.variance_sources(model, source, grid={"count": counts}, replicates=64 if run.tiny else 128)
print(split.to_frame()[["count", "variance", "variance_stderr", *split.terms]].round(3).to_string())

with picture(run.folder / "double_descent.png", 2) as (left, right):
    every, d = np.arange(1, max(sizes) + 1), np.array(sizes)
    for name, curve, found, color in zip(
        ["bias²", "variance"], exact(every), [study.bias2, study.variance], ["#0072B2", "#E69F00"], strict=True
    ):
        left.plot(every, curve, color=color, label=f"{name}, exact")
        left.plot(d[~study.unreliable], found[~study.unreliable], "o", color=color, label=f"{name}, simulated")
    left.plot(d[study.unreliable], study.variance[study.unreliable].clip(max=2.9), "x", c="#D55E00", label="unreliable")
    left.axvspan(ROWS - 1, ROWS + 1, color="grey", alpha=0.2, label="infinite variance")
    left.set(xlabel="inputs", ylim=(-0.05, 3), title=f"Minimum-norm least squares, {ROWS} rows")

    right.stackplot(counts, *(np.maximum(term, 0) for term in split.terms.values()), labels=list(split.terms))
    log_axis(right, "features", counts[::2])
    right.set(ylabel="variance", title=f"Random ReLU features, {ROWS} rows")
