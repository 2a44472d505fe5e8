"""A table with numbers, text, a category, a boolean and gaps, and scikit-learn's way to prepare it."""

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

REGIONS = ["east", "north", "south"]


def mixed_table(n=90, missing=True, seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "load": rng.normal(50, 9, n),
            "region": rng.choice(REGIONS, n, p=[0.2, 0.6, 0.2]).astype(object),
            "age": rng.integers(1, 30, n),
            "member": rng.random(n) < 0.4,
            "size": pd.Categorical(rng.choice(["large", "small"], n)),
        }
    )
    y = (0.2 * X.load + 3 * (X.region == "north") - 2 * X.member + 0.1 * X.age + rng.normal(size=n)).to_numpy()
    if missing:
        X.loc[rng.choice(n, 9), "load"] = np.nan
        X.loc[rng.choice(n, 5), "region"] = np.nan
    return X, y


def prepared(*rest, scale=True):
    """The columns are in the order of jaxsl's."""

    def dummies(levels):
        coder = OneHotEncoder(categories=[levels], drop="first", sparse_output=False)
        return make_pipeline(SimpleImputer(strategy="most_frequent"), coder)

    columns = [
        ("load", SimpleImputer(), ["load"]),
        ("region", dummies(REGIONS), ["region"]),
        ("rest", "passthrough", ["age", "member"]),
        ("size", dummies(["large", "small"]), ["size"]),
    ]
    return make_pipeline(ColumnTransformer(columns), *[StandardScaler()] * scale, *rest)
