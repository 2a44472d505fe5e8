"""Polynomials overfit a sine, and a ridge penalty trades bias against variance."""

import numpy as np
from gallery import options, picture

import jaxsl as sl

run = options(__doc__)
degrees, replicates = ([3], 2000) if run.tiny else (range(10), 100_000)

model = sl.LinearRegression(basis=sl.Polynomial(1))
evenly_spaced = sl.Simulated(sl.problems.sine().truth, np.linspace(0, 1, 10), 0.3, x_test=(np.arange(200) + 0.5) / 200)
polynomials = sl.bias_variance(model, evenly_spaced, grid={"degree": degrees}, replicates=replicates)
print(polynomials, end="\n\n")

model = sl.LinearRegression(basis=sl.GaussianBumps(24, width=0.05), penalize_intercept=True)
penalties = np.exp([-2.4, -0.31, 2.6] if run.tiny else sorted([*np.arange(-5, 4.1, 0.5), -2.4, -0.31, 2.6]))
ridge = sl.bias_variance(model, sl.problems.sine(25, 0.3), grid={"l2": penalties}, replicates=replicates)
print(ridge)

with picture(run.folder / "overfitting.png", 2) as (left, right):
    left.plot(degrees, np.sqrt(polynomials.error), "o-", color="black", label="test")
    left.plot(degrees, np.sqrt(np.abs(polynomials.train_error)), "o--", color="#009E73", label="training")
    left.axhline(0.3, color="grey", linestyle=":", label="noise")
    left.set(xlabel="degree", ylabel="RMS error", title="Polynomials on 10 evenly spaced points")
    ridge.plot(ax=right)
    right.set_title("Ridge on 24 Gaussian bumps, 25 random points")
