"""Kernel ridge regression."""

from jaxsl.registry import NO_INTERCEPT, Command, Effect, Learner, Option, Saved

_OPTIONS = (
    Option("kernel", str, "For kernel: gaussian (default), or laplace."),
    Option("width", float, "The kernel's width. Default: 1."),
    Option("l2", float, "For kernel, 1."),
    NO_INTERCEPT,
)

LEARNER = Learner(
    saved={
        "KernelRidge": Saved(".model:KernelRidge", "width l2 kernel intercept dtype"),
        "KernelParams": Saved(".model:KernelParams", "x dual_coef intercept"),
    },
    commands={"kernel": Command(".model:KernelRidge", "regression", _OPTIONS)},
    effects={"width": Effect("simplicity", +1), "l2": Effect("penalty", +1)},
)
