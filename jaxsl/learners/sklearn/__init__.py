"""scikit-learn's estimators as models. joblib's workers import this folder, so this file must not import JAX."""

from jaxsl.registry import Learner, Saved

LEARNER = Learner(
    saved={
        "Estimator": Saved(".model:Estimator", "_held parameters _classifies"),
        "_Held": Saved(".model:_Held", "estimator"),
    },
)
