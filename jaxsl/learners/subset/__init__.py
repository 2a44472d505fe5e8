"""Best subsets and forward stepwise selection."""

from jaxsl.registry import Command, Effect, Learner, Option, Saved

_OPTIONS = (
    Option("size", int, "The number of columns that subset keeps.", required=True),
    Option("search", str, "For subset: all (default), or forward."),
)

LEARNER = Learner(
    saved={
        "BestSubset": Saved(".model:BestSubset", "size search task n_classes dtype"),
        "SubsetParams": Saved(".model:SubsetParams", "centre level slope chosen"),
    },
    commands={"subset": Command(".model:BestSubset", "either", _OPTIONS)},
    effects={"size": Effect("simplicity", -1)},
    unpenalised=("BestSubset",),
)
