"""The cross-validated loss as a function that can be differentiated."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxsl.base.checked import as_model
from jaxsl.base.model import Model
from jaxsl.data.arrays import TrainingSet, training_arrays
from jaxsl.data.checks import check_choice, check_whole
from jaxsl.decision.losses import Loss, loss_for
from jaxsl.runtime.precision import never_tf32
from jaxsl.runtime.pytrees import is_traced, runs_on_host
from jaxsl.studies.selection.inner_folds import draw_folds, fit_folds


@never_tf32
def cv_loss(
    model: Any, key: PRNGKeyArray, x: Any, y: Any, weights: Any = None, *, folds: Any = 5, loss: str | None = None
) -> Float[Array, ""]:
    """The cross-validated loss, in the pure layer: differentiable in the model's float fields, through its fits.

    NaN if a fold's fit diverged or is singular.

    Args:
        folds: A number of random folds, drawn from `key` as in `Tuned`; or a concrete array of fold numbers.
        loss: `"squared"` for a regressor. For a classifier, `"log"` (the default) or `"brier"`.

    >>> import jax, jax.numpy as jnp, jaxsl as sl
    >>> x = jnp.linspace(0, 1, 10)[:, None]
    >>> def error(l2):
    ...     return sl.tuning.cv_loss(sl.LinearRegression(l2=l2), jax.random.key(0), x, 2 * x[:, 0])
    >>> bool(jax.jit(jax.grad(error))(1.0) > 0)  # without noise, a penalty only hurts
    True
    """
    model, data, (fold_key, key) = as_model(model), TrainingSet(*training_arrays(x, y, weights)), jax.random.split(key)
    if runs_on_host(model):
        raise ValueError(
            f"{model.name} is or holds a scikit-learn estimator, which has no gradient. Use cross_validate."
        )
    if is_traced(folds):
        raise ValueError("folds sets the shapes, so it cannot be traced. Close over it, or mark it static.")
    if np.ndim(folds) == 0:
        count = check_whole("folds", folds, low=2)
        numbers = draw_folds(fold_key, data, count, model.is_classifier, keep_copies=True)
    else:
        distinct, numbers = np.unique(folds, return_inverse=True)
        if np.shape(folds) != data.y.shape or (count := len(distinct)) < 2:
            raise ValueError(f"folds must give each of the {len(data.y)} rows one of two or more fold numbers.")
    held = jnp.asarray(numbers)[None] == jnp.arange(count)[:, None]
    return fit_folds(model, data.x.dtype.name, smooth_loss(loss, model), key, data, ~held, held)[0]


def smooth_loss(name: str | None, model: Model) -> Loss:
    if model.is_classifier:
        check_choice("For a gradient, loss", name := name or "log", ("log", "brier"))
    return loss_for(name, [model])
