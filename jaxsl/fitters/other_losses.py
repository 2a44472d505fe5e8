"""Cross-validates a fitter that knows only squared error under any other loss.

It applies to folds, and to a fitter with a `readout`. That gives the fitted values at every row, from which the
training error is computed again. It declines what that fitter declines.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import equinox as eqx
import jax
from jaxtyping import Array, Float

from jaxsl.core.arrays import error_of
from jaxsl.fitters.base import Fits, Fitter, Survey
from jaxsl.fitters.training_sets import TrainingSets


class _SquaredError(eqx.Module):
    name: ClassVar[str] = "squared"

    def __call__(self, output: Array, y: Array) -> Array:
        return (output - y) ** 2


class Rescored(Fitter):
    fitter: Fitter
    y: Float[Any, " n"]
    loss: Callable[[Array, Array], Array]

    @property
    def name(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.fitter.name

    @property
    def readout(self) -> Any:
        return self.fitter.readout

    def __call__(self, sets: TrainingSets) -> Fits:
        def errors(one: tuple[Array, Array]) -> Array:
            return jax.vmap(lambda fitted: error_of(self.loss, fitted, self.y, one[1]))(one[0] @ self.readout.T)

        fits = self.fitter(sets)
        return fits._replace(train_error=jax.lax.map(errors, (fits.predictions, sets.pool_weights())))


def rescored(fitters: Callable[[Survey], Iterable[Fitter]], survey: Survey) -> Iterator[Fitter]:
    """`fitters` are asked for as if the folds were resamples, under squared error."""
    if survey.splits is not None:
        for fitter in fitters(survey._replace(splits=None, loss=_SquaredError())):
            yield Rescored(fitter, survey.y, survey.loss)
