"""Cross-validation workloads. Each timed call includes the refit on all rows."""

from typing import Any

import numpy as np
from sklearn import linear_model, model_selection

import jaxsl as sl
from benchmarks.workload import Answer, Peer, Work, Workload

FOLDS = 10


def _data(n: int, d: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Inputs, a linear score of variance 1, and each row's fold."""
    X = np.random.default_rng(0).standard_normal((n, d))
    return X, X.sum(axis=1) / np.sqrt(d), np.random.default_rng(1).permutation(n) % FOLDS


def _run(model: Any, X: np.ndarray, y: np.ndarray, folds: np.ndarray, l2: np.ndarray, loss: str) -> Any:
    def run(_count: int, **options: Any) -> Any:
        result = sl.cross_validate(model, X, y, folds=folds, grid={"l2": l2}, loss=loss, **options)
        result.fit.predict(X[:1])
        return result

    return run


def cv() -> Workload:
    """Ridge, 100,000 x 100, 10 folds, 50 penalties."""
    n, d, l2 = 100_000, 100, np.logspace(-1, 5, 50)
    X, score, folds = _data(n, d)
    y = score + np.random.default_rng(2).standard_normal(n)

    def grid_search(_count: int) -> Answer:
        split, ridge = model_selection.PredefinedSplit(folds), linear_model.Ridge()
        search = model_selection.GridSearchCV(
            ridge, {"alpha": l2}, cv=split, scoring="neg_mean_squared_error", n_jobs=-1
        )
        return {"error": -search.fit(X, y).cv_results_["mean_test_score"]}

    def ridge_cv(_count: int) -> Answer:
        """Its fast path leaves one row out, not one fold, so it is checked by the error of its final fit."""
        residuals = y - linear_model.RidgeCV(l2).fit(X, y).predict(X)
        return {"fit.train_error": np.mean(residuals**2)}

    rivals = [Peer("GridSearchCV", "sklearn", grid_search, 1, 250), Peer("RidgeCV", "sklearn", ridge_cv, 1, 15)]
    work = Work(n * d * d + FOLDS * (9 * d**3 + 4 * len(l2) * d * d))
    return Workload(_run(sl.LinearRegression(), X, y, folds, l2, "squared"), 1, work, rivals)


def logistic_cv() -> Workload:
    """Logistic regression, 20,000 x 50, 10 folds, 20 penalties."""
    n, d, l2 = 20_000, 50, np.logspace(3, -2, 20)
    X, score, folds = _data(n, d)
    y = (2 * score + np.random.default_rng(2).logistic(size=n) > 0).astype(int)

    def peer(solver: str) -> Peer:
        def run(_count: int) -> Answer:
            options = {"scoring": "neg_log_loss", "l1_ratios": (0,), "use_legacy_attributes": False, "tol": 1e-8}
            search = linear_model.LogisticRegressionCV(
                Cs=1 / (2 * l2), cv=model_selection.PredefinedSplit(folds), solver=solver, n_jobs=-1, **options
            )
            return {"error": -search.fit(X, y).scores_.mean(axis=0).ravel()}

        return Peer(f"LogisticRegressionCV with {solver}", "sklearn", run, 1, 3)

    passes = 4 * FOLDS * len(l2)
    work = Work(passes * 4 * n * d, functions=passes * n)
    rivals = [peer("lbfgs"), peer("newton-cholesky")]
    return Workload(_run(sl.LogisticRegression(), X, y, folds, l2, "log"), 1, work, rivals)
