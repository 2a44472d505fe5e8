"""The geometry of a linear decision boundary."""

import math
from typing import Any

import numpy as np

from jaxsl.data.checks import check_real
from jaxsl.data.reading import read_features, read_numbers
from jaxsl.data.schema import Schema


class Hyperplane:
    """The points where `coef @ x + intercept = 0`. Methods take `(n, d)` points, or `(d,)` for one.

    Attributes:
        normal: The unit vector towards the positive side, which for a fit is the second class's.
        offset: The origin's signed distance.
        distance_from_origin: Its absolute value.

    >>> plane = Hyperplane([3, 4], -10)
    >>> plane.normal, plane.distance_from_origin, plane.project([0, 0]).round(9)
    (array([0.6, 0.8]), 2.0, array([1.2, 1.6]))
    """

    def __init__(self, coef: Any, intercept: float = 0.0, schema: Schema | None = None) -> None:
        coef = read_numbers(coef, "coef")
        check_real("intercept", intercept)
        length = math.hypot(*coef)  # which, unlike a sum of squares, neither overflows nor underflows
        if not length:
            raise ValueError("Every coefficient is 0, so the score is constant and there is no hyperplane.")
        self.normal, self.offset = coef / length, float(intercept) / length
        self.distance_from_origin = abs(self.offset)
        self._schema = schema or Schema(None, (None,) * len(coef))

    def __repr__(self) -> str:
        return f"Hyperplane({self.normal.tolist()}, {self.offset})"

    def signed_distance(self, X: Any) -> np.ndarray:
        """Each point's distance from the hyperplane, `normal @ x + offset`: above 0 on the positive side.

        >>> Hyperplane([0, 2], -2).signed_distance([[5, 3], [5, 0]]).tolist()
        [2.0, -1.0]
        """
        return self._points(X) @ self.normal + self.offset

    def project(self, X: Any) -> np.ndarray:
        """The nearest point of the hyperplane to each point, `x - signed_distance(x) * normal`.

        >>> Hyperplane([0, 2], -2).project([5, 3]).tolist()
        [5.0, 1.0]
        """
        x = self._points(X)
        return x - (x @ self.normal + self.offset)[..., None] * self.normal

    def _points(self, X: Any) -> np.ndarray:
        if np.ndim(X) == 1 and len(self.normal) > 1:  # one point; with one input, a vector is many points
            return read_features([X], like=self._schema)[0][0]
        return read_features(X, like=self._schema)[0]
