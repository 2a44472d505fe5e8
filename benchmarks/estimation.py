"""Times a study of coefficients beside a statsmodels loop, and integrated label noise beside sampled noise."""

import importlib.util
import sys
from typing import Any

import numpy as np

import jaxsl as sl
from benchmarks.machine import fastest, timed


def against(ratio: float, target: float) -> str:
    return f"{ratio:,.1f} x (target {target}{'' if ratio >= target else ', MISSED'})"


def verdict(agrees: bool) -> str:
    return "agrees" if agrees else "DISAGREES"


def coverage() -> bool:
    """Least squares on 100 x 10, whose intervals cover exactly 95% of the time."""
    n, coef, count, their_count = 100, np.linspace(0, 1, 10), 200_000, 3000

    def ours() -> Any:
        return sl.estimator_study(
            sl.LinearRegression(), sl.problems.linear(n, coef=coef), replicates=count, progress=False
        )

    first, study = timed(ours)
    seconds = fastest(ours)
    print(
        f"\nestimator: {seconds / count * 1e6:.3g} us per training set; {first - seconds:.1f} s more on the first call"
    )
    print(
        f"  coverage {study.coverage.min():.4f} to {study.coverage.max():.4f}, each ± {study.stderr.coverage.max():.4f}"
    )
    agrees = bool((np.abs(study.coverage - 0.95) < 5 * study.stderr.coverage).all())
    if not importlib.util.find_spec("statsmodels"):
        print("  statsmodels: not installed")
        return agrees
    import statsmodels.api as sm

    def loop() -> tuple[np.ndarray, np.ndarray]:
        rng, estimates, covered = np.random.default_rng(0), [], []
        for _ in range(their_count):
            x = rng.standard_normal((n, len(coef)))
            fit = sm.OLS(x @ coef + rng.standard_normal(n), sm.add_constant(x)).fit()
            low, high = fit.conf_int()[1:].T
            estimates.append(fit.params[1:])
            covered.append((low <= coef) & (coef <= high))
        return np.var(estimates, axis=0, ddof=1), np.mean(covered, axis=0)

    gaps = np.subtract(loop(), [study.variance, study.coverage]) / [study.stderr.variance, study.stderr.coverage]
    agrees &= bool((np.abs(gaps) < 5 * (1 + count / their_count) ** 0.5).all())
    theirs = fastest(loop, 2) / their_count
    print(f"  statsmodels loop: {theirs * 1e6:.0f} us, {against(theirs * count / seconds, 300)}; {verdict(agrees)}")
    return agrees


def integrated_noise() -> bool:
    """Degree 5 on the sine with 100 rows. The time to a given standard error is in proportion to seconds x stderr^2."""
    model, source, count = sl.LinearRegression(sl.Polynomial(5)), sl.problems.sine(100), 400_000
    found = {}
    for integrate in False, True:

        def run(seed: int = 0, integrate: bool = integrate) -> Any:
            return sl.bias_variance(
                model, source, replicates=count, seed=seed, progress=False, integrate_noise=integrate
            )

        studies = [run(seed) for seed in range(5)]  # one standard error is itself uncertain by a tenth
        stderr = np.mean([study.stderr.variance**2 for study in studies]) ** 0.5
        found[integrate] = fastest(run), studies[0].variance.item(), stderr
    print()
    for integrate, (seconds, variance, stderr) in found.items():
        way = "integrated" if integrate else "sampled"
        print(f"noise {way}: {seconds / count * 1e6:.3g} us per training set, variance {variance:.7f} ± {stderr:.7f}")
    (slow, first, wide), (quick, second, narrow) = found.values()
    agrees = bool(abs(first - second) < 5 * np.hypot(wide, narrow))
    print(f"  sooner to a standard error: {against(slow * wide**2 / (quick * narrow**2), 10)}; {verdict(agrees)}")
    return agrees


if __name__ == "__main__":
    sys.exit(0 if all([coverage(), integrated_noise()]) else 1)
