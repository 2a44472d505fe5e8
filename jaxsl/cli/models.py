"""Builds models from the options."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jaxsl as sl
from jaxsl.cli.grid import refuse_overridden, swept
from jaxsl.cli.options import DataOptions, ModelOptions, given, listed, refuse

if TYPE_CHECKING:
    from jaxsl.cli.dataset import Dataset


class _Kind(NamedTuple):
    constructor: str
    options: tuple[str, ...]


_BUMPS = "bumps", "width", "low", "high"
_STEPPING = "learning_rate", "tol", "max_steps", "max_epochs", "batch_size"
_PENALTY = "l2", "standardize", "penalize_intercept"
_LINEAR = "degree", *_BUMPS, *_PENALTY, "no_intercept", "solver", *_STEPPING
_NETWORK = "hidden", "activation", "task", "l2", "solver", *_STEPPING
_TASKS = "regression", "classification"

_MODELS = {
    "linear": _Kind("LinearRegression", _LINEAR),
    "logistic": _Kind("LogisticRegression", _LINEAR),
    "lda": _Kind("LDA", ("priors", "shrinkage", "ddof")),
    "qda": _Kind("QDA", ("priors", "shrinkage", "ddof")),
    "naive-bayes": _Kind("NaiveBayes", ("priors", "ddof", "categorical", "smoothing")),
    "nearest-mean": _Kind("NearestMean", ()),
    "mlp": _Kind("MLP", _NETWORK),
}
_SOLVERS = {
    "gd": _Kind("GradientDescent", ("learning_rate", "tol", "max_steps")),
    "sgd": _Kind("SGD", ("learning_rate", "tol", "max_epochs", "batch_size")),
}


class Models:
    """The models that the options ask for. Making this checks the options, and needs neither data nor JAX.

    Without `--task`, a network does what the other models do; alone, it classifies if the source `has_classes`.
    """

    def __init__(
        self, options: ModelOptions, data: DataOptions, grid: Mapping[str, list[Any]], has_classes: bool = False
    ) -> None:
        self._names = [name.lower().replace("_", "-") for name in listed(options.model)] or ["linear"]
        self._given = {name: value for name, value in given(options).items() if name not in ("model", "grid")}
        self._given |= {"categorical": data.categorical} if data.categorical else {}
        self._swept = swept(grid)
        self._classifies = {name: name != "linear" for name in self._names if name != "mlp"}
        if "mlp" in self._names:
            by_default = any(self._classifies.values()) if self._classifies else has_classes
            self._classifies["mlp"] = options.task == "classification" if options.task else by_default
        self.classify = all(self._classifies.values())
        self._check_names()
        refuse_overridden(self._given, grid)
        self._check_effects()

    def build(self, data: "Dataset | None") -> Any:
        """One model, or a dict of them by name."""
        models = {name: self._model(_MODELS[name], data) for name in self._names}
        return models if len(models) > 1 else models[self._names[0]]

    def _check_names(self) -> None:
        for name in self._names:
            if name not in _MODELS:
                raise ValueError(f"--model must be among {', '.join(_MODELS)}; got {name!r}.")
            if self._names.count(name) > 1:
                raise ValueError(f"--model lists {name} twice. To compare its settings, use --grid.")
        if (task := self._given.get("task", "regression")) not in _TASKS:
            raise ValueError(f"--task must be {' or '.join(_TASKS)}; got {task!r}.")
        if not self.classify and any(self._classifies.values()):
            regressor = min(self._names, key=self._classifies.__getitem__)
            raise ValueError(
                f"--model mixes {regressor}, a regressor, with classifiers. Their errors cannot be compared."
            )
        if (solver := self._given.get("solver", "gd")) not in _SOLVERS:
            raise ValueError(f"--solver must be one of {', '.join(_SOLVERS)}; got {solver!r}.")

    def _check_effects(self) -> None:
        chosen, values = self._given, self._given | self._swept
        taken = {option for name in self._names for option in _MODELS[name].options}
        refuse([name for name in chosen if name not in taken], f"on --model {','.join(self._names)}")

        solver = chosen.get("solver", "gd" if "mlp" in self._names else None)  # Adam takes the options of gd
        idle = [name for name in _STEPPING if name in values and not (solver and name in _SOLVERS[solver].options)]
        for name in idle:
            needed = " or ".join(key for key, kind in _SOLVERS.items() if name in kind.options)
            self._refuse(name, f"without --solver {needed}")

        bumps = "bumps" in values or "count" in values
        if bumps and "degree" in values:
            raise ValueError("A model has one basis. Give a degree or --bumps, not both.")
        if bumps and "width" not in values:
            raise ValueError("Bumps need a width, in the units of the inputs. Add --width, or --grid width=...")
        if not bumps:
            for name in _BUMPS:
                self._refuse(name, "without --bumps")
        if "no_intercept" in chosen or not values.get("l2"):
            self._refuse("penalize_intercept", "unless there is an intercept and --l2 is above 0")
        if "categorical" not in chosen:
            self._refuse("smoothing", "without --categorical")

    def _refuse(self, name: str, reason: str) -> None:
        if name in self._swept:
            raise ValueError(f"--grid {name} has no effect {reason}.")
        refuse({name} & set(self._given), reason)

    def _pick(self, names: tuple[str, ...]) -> dict[str, Any]:
        return {name: self._given[name] for name in names if name in self._given}

    def _model(self, kind: _Kind, data: "Dataset | None") -> Any:
        if kind.options is _LINEAR:
            arguments = self._pick(_PENALTY) | {
                "basis": self._basis(data),
                "intercept": "no_intercept" not in self._given,
                "solver": self._solver(),
            }
        elif kind.options is _NETWORK:
            arguments = self._pick(("activation", "l2")) | {
                "task": _TASKS[self.classify],
                "solver": self._solver() or dataclasses.replace(sl.MLP().solver, **self._pick(_SOLVERS["gd"].options)),
            }
            if "hidden" in self._given:
                arguments["hidden"] = _widths(self._given["hidden"])
        else:
            arguments = self._pick(kind.options)
            if "priors" in arguments:
                arguments["priors"] = _priors(arguments["priors"])
            if data and "categorical" in arguments:
                arguments["categorical"] = data.categorical
        return getattr(sl, kind.constructor)(**arguments)

    def _solver(self) -> Any:
        solver = _SOLVERS.get(self._given.get("solver", ""))
        return solver and getattr(sl, solver.constructor)(**self._pick(solver.options))

    def _basis(self, data: "Dataset | None") -> Any:
        values = self._given | {name: values[0] for name, values in self._swept.items()}
        if "degree" in values:
            return sl.Polynomial(values["degree"])
        if "width" not in values:
            return None
        low, high = (data.X.min(numeric_only=True).min(), data.X.max(numeric_only=True).max()) if data else (0.0, 1.0)
        count = values["bumps"] if "bumps" in values else values["count"]
        return sl.GaussianBumps(count, values["width"], values.get("low", low), values.get("high", high))


def _widths(text: str) -> int | tuple[int, ...]:
    try:
        widths = tuple(map(int, text.split(",")))
    except ValueError:
        raise ValueError(f"--hidden must list the width of each layer, such as 32 or 32,16; got {text!r}.") from None
    return widths[0] if len(widths) == 1 else widths


def _priors(text: str) -> list[float]:
    try:
        return [float(item) for item in text.split(",")]
    except ValueError:
        raise ValueError(f"--priors must list one number per class, such as 0.7,0.3; got {text!r}.") from None
