"""Least squares and ridge: which fitters a grid over `l2` and a polynomial's degree gets, and in what order.

With `l1`, they get `lasso.py`. Otherwise the cells must have no `solver`, one number as `l2`, and a basis that is not
random. `standardize` needs a free intercept. The files named here give each fitter's formula, and say when it declines.

| Training sets | Fitter |
|---|---|
| leave-one-out | `ridge_leverage.py`, then the last row |
| other folds | `ridge_folds.py`, then the last row |
| more coefficients than rows | `ridge_dual.py` |
| of polynomials in one input, on a GPU | `ridge_chebyshev.py`, then the last row |
| any | `ridge_primal.py` |

Folds under another loss get `other_losses.py`. The extras come from `coefficients.py` and `ridge_noise.py`.
"""

import functools
from collections.abc import Iterator, Sequence

from jaxsl.fitters.base import Fitter, Survey
from jaxsl.fitters.coefficients import normal_equations
from jaxsl.fitters.lasso import lasso_fitters
from jaxsl.fitters.other_losses import rescored
from jaxsl.fitters.ridge_chebyshev import chebyshev_fitter
from jaxsl.fitters.ridge_dual import dual_fitter
from jaxsl.fitters.ridge_folds import fold_grams_fitter
from jaxsl.fitters.ridge_leverage import leverage_fitter
from jaxsl.fitters.ridge_noise import noise_fitter
from jaxsl.fitters.ridge_primal import Sweep, primal_fitters
from jaxsl.fitters.shared_frame import shares_a_frame
from jaxsl.fitters.table import fast_path
from jaxsl.models.linear.base import LinearModel
from jaxsl.models.linear.linear_regression import LinearRegression


@fast_path(LinearRegression, sweeps=("l2", "l1", "basis.degree"), extras=("coefficients", "noise"))
def ridge_fitters(models: Sequence[LinearModel], survey: Survey) -> Iterator[Fitter]:
    if not survey.squares_errors:
        yield from rescored(functools.partial(ridge_fitters, models), survey)
        return
    if models[0].is_lasso:
        yield from lasso_fitters(models, survey)
    if models[0].solver is not None or not shares_a_frame(models[0]):
        return
    if survey.extra:
        sweep = Sweep(models, survey._replace(dtype="float64"))
        yield from filter(None, [noise_fitter(sweep) if survey.extra == "noise" else normal_equations(models, survey)])
        return
    if (splits := survey.splits) is not None and (
        for_folds := leverage_fitter(models, survey, splits) or fold_grams_fitter(models, survey, splits)
    ):
        yield for_folds
    if dual := dual_fitter(models, survey):
        yield dual
    elif (sweep := Sweep(models, survey)).is_narrow:
        if chebyshev := chebyshev_fitter(sweep):
            yield chebyshev
        yield from primal_fitters(sweep)
