"""The fast paths of the linear models. `ridge.py` and `logistic.py` say which fitters a grid gets."""

from jaxsl.learners.linear.fitters import logistic, ridge

__all__ = ["logistic", "ridge"]
