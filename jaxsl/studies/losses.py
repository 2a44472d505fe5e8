"""The losses of a study, each with its split into bias, variance and noise.

The split works on NumPy moments whose last axes are the test points, and then the classes if there are any.
"""

import abc
from typing import Any, ClassVar

import equinox as eqx
import numpy as np
from jaxtyping import Array

from jaxsl.core.checks import check_choice
from jaxsl.engine.tallies import Moments


class Loss(eqx.Module):
    name: ClassVar[str]
    classifies: ClassVar[bool]

    @abc.abstractmethod
    def __call__(self, output: Array, y: Array) -> Array:
        """The loss of each row, from the output of `apply` and the labels."""

    @abc.abstractmethod
    def expected(self, output: Array, target: Array, noise: Array) -> Array:
        """The loss at each test point, averaged over its label."""

    def encode(self, output: Array) -> Array:
        """What is averaged over replicates."""
        return output

    @abc.abstractmethod
    def split(self, moments: Moments, target: np.ndarray, noise: np.ndarray) -> dict[str, np.ndarray]:
        """`bias2`, `variance`, `noise`, `error` and any details, at each point."""

    @abc.abstractmethod
    def share(self, encoded: np.ndarray, moments: Moments) -> np.ndarray:
        """What one replicate adds to `variance` at each point."""

    def central(self, moments: Moments) -> np.ndarray:
        """The prediction that bias is measured from."""
        return moments.mean


class Squared(Loss):
    name = "squared"
    classifies = False

    def __call__(self, output: Array, y: Array) -> Array:
        return (output - y) ** 2

    def expected(self, output: Array, target: Array, noise: Array) -> Array:
        return (output - target) ** 2 + noise

    def split(self, moments: Moments, target: np.ndarray, noise: np.ndarray) -> dict[str, np.ndarray]:
        variance = moments.squares / (moments.n - 1)
        bias2 = (moments.mean - target) ** 2 - variance / moments.n  # the mean has a variance of its own
        return {
            "bias2": bias2,
            "variance": variance,
            "noise": noise + np.zeros(bias2.shape),
            "error": bias2 + variance + noise,
        }

    def share(self, encoded: np.ndarray, moments: Moments) -> np.ndarray:
        return (encoded - moments.mean) ** 2 / (moments.n - 1)


LOSSES: dict[str, Loss] = {loss.name: loss for loss in (Squared(),)}


def choose_loss(name: Any, classify: bool) -> Loss:
    if name is None:
        name = "zero_one" if classify else "squared"
    fitting = [key for key, loss in LOSSES.items() if loss.classifies == classify]
    check_choice(f"For a {'classifier' if classify else 'regressor'}, loss", name, fitting)
    return LOSSES[name]
