"""Nearest neighbours."""

from jaxsl.registry import Command, Effect, Learner, Option, Saved

_OPTIONS = (Option("k", int, "The neighbours of knn. Default: 5."),)

LEARNER = Learner(
    saved={
        "NearestNeighbors": Saved(".model:NearestNeighbors", "k task n_classes dtype"),
        "Neighbours": Saved(".model:Neighbours", "x targets weights"),
    },
    commands={"knn": Command(".model:NearestNeighbors", "either", _OPTIONS)},
    effects={"k": Effect("simplicity", +1)},
    unpenalised=("NearestNeighbors",),
)
