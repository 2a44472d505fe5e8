"""The fast paths of the linear models. `ridge.py` and `logistic.py` say which fitters a grid gets."""

__all__ = ["logistic", "ridge"]
