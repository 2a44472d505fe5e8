"""Checks that a study's label noise can be integrated: the source must say what it is, and the model be linear in y."""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array

from jaxsl.base import checked
from jaxsl.base.fitter import Survey
from jaxsl.base.model import Model, tags_of
from jaxsl.base.source import Source, offers_of
from jaxsl.decision.losses import Loss
from jaxsl.engine.job import root_key
from jaxsl.runtime.compiled import call_compiled


def without_noise(sources: Sequence[Source], models: Sequence[Model], loss: Loss) -> list[Source]:
    """The sources with their truths as labels. Raises, before anything is drawn, if the noise cannot be integrated."""
    for model in models:
        if reason := "it is a classifier" if model.is_classifier else tags_of(model).why_not_linear_in_y:
            raise ValueError(
                f"integrate_noise=True needs predictions that are linear in y, and {model.name}'s are not known to be: "
                f"{reason}. Leave integrate_noise out."
            )
    noiseless = []
    for source in sources:
        if (switch_off := offers_of(source).without_noise) is None:
            raise ValueError(
                "integrate_noise=True needs the true mean and noise of every training row, which only a Simulated "
                f"source that draws its labels in the usual way gives; got {type(source).__name__}. Leave "
                "integrate_noise out."
            )
        noiseless.append(switch_off())
    if loss.name != "squared":
        raise ValueError(f"integrate_noise=True needs loss='squared', got {loss.name!r}.")
    return noiseless


def check_linear(model: Model, survey: Survey) -> None:
    """Raise unless the fit to a combination of two `y` is that combination of their fits, at several scales."""
    x, weights = survey.x[: survey.n_train], survey.weights[: survey.n_train]
    u, v = np.random.default_rng(0).normal(size=(2, len(x)))
    factors = np.array([[1.0, 0.0], [0.0, 1.0], [0.7, -1.9], [1e4, 3e3], [-1e-4, 2e-4]])
    fits = np.asarray(call_compiled(_predictions, model, x, factors @ np.stack([u, v]), weights, survey.x_test))
    expected = factors @ fits[:2]
    if not (np.abs(fits - expected) <= 1e-5 * np.abs(expected).max(axis=1, keepdims=True)).all():
        raise ValueError(
            f"{model.name} counts as linear in y, but its fit to a sum of two y is not the sum of its fits to each. "
            "Use bias_variance without integrate_noise."
        )


def _predictions(model: Model, x: Array, ys: Array, weights: Array, x_test: Array) -> Array:
    def predict(y: Array) -> Array:
        return checked.apply(model, "float64", checked.train(model, "float64", root_key(0), x, y, weights)[0], x_test)

    return jax.vmap(predict)(ys)
