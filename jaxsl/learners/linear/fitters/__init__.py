"""The fast paths of the linear models. `ridge.py`, `logistic.py` and `products.py` say which fitters a grid gets."""

from jaxsl.learners.linear.fitters import logistic, products, ridge

__all__ = ["logistic", "products", "ridge"]
