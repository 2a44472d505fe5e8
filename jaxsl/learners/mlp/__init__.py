"""Fully connected networks."""

from jaxsl.registry import L2, SOLVER, Command, Effect, Learner, Option, Saved


def _widths(text: str) -> int | tuple[int, ...]:
    try:
        widths = tuple(map(int, text.split(",")))
    except ValueError:
        raise ValueError(f"--hidden must list the width of each layer, such as 32 or 32,16; got {text!r}.") from None
    return widths[0] if len(widths) == 1 else widths


_OPTIONS = (
    Option("hidden", str, "The width of each hidden layer of mlp. Default: 32.", "N,N", convert=_widths),
    Option("activation", str, "For mlp: tanh (default), relu, sigmoid, gelu or cos."),
    L2,
    *SOLVER,
)

LEARNER = Learner(
    saved={
        "MLP": Saved(".model:MLP", "hidden activation l2 solver task n_classes"),
        "Layer": Saved(".model:Layer", "weights biases"),
    },
    commands={"mlp": Command(".model:MLP", "either", _OPTIONS, default_solver="gd")},
    effects={"hidden": Effect("simplicity", -1), "l2": Effect("penalty", +1)},
)
