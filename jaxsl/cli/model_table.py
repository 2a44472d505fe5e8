"""The values of `--model` and `--solver`. Each learner declares its own models and their options: see `Command`."""

from typing import NamedTuple

from jaxsl.registry import Option, all_learners

DEFAULT_MODEL = "linear"
MODELS = dict(all_learners().commands)


class Solver(NamedTuple):
    """One value of `--solver`."""

    constructor: str
    options: tuple[str, ...]


SOLVERS = {
    "gd": Solver("jaxsl.GradientDescent", ("learning_rate", "tol", "max_steps")),
    "sgd": Solver("jaxsl.SGD", ("learning_rate", "tol", "max_epochs", "batch_size")),
}


def model_options() -> list[Option]:
    """Every model's options, each once, in the order of the table."""
    return list(dict.fromkeys(option for entry in MODELS.values() for option in entry.options))
