"""The models that `--model` can name, and their options. To add a model, add an entry to `MODELS`.

The help, the checks and the building of models all read this table. It names classes by their import paths, so that
reading it does not import JAX.
"""

import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple


class Option(NamedTuple):
    """A flag that gives a keyword to a model's constructor: `max_depth` is typed as `--max-depth`.

    Several entries may each declare an option of the same name and type. The help then joins their texts.
    """

    name: str
    type: type  # int, float, str, or bool for a flag with no value
    help: str
    metavar: str | None = None  # the value's placeholder in the help, if not N, X or NAME as its type implies
    keyword: str | None = None  # the constructor's name for it, if that is not `name`
    convert: Callable[[Any], Any] = lambda value: value  # raises ValueError for a value that it cannot read
    required: bool = False  # the constructor has no default, so the option or a grid must give it


class Entry(NamedTuple):
    """One model. An option that the user leaves out is not passed, so the constructor's default holds."""

    constructor: str  # the import path of a class, or of a function that returns a model
    task: Literal["regression", "classification", "either"]  # "either" follows --task, and is passed `task`
    options: tuple[Option, ...] = ()
    takes_categorical: bool = False  # it counts levels itself, and is passed the positions of those in --categorical
    default_solver: str | None = None  # the key in `SOLVERS` whose options adjust its own solver, without --solver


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


# A model that takes these two groups is passed one `basis` and one `solver`, built from their options.
BASIS = (
    Option("degree", int, "Use a polynomial basis of this degree."),
    Option("bumps", int, "Use a basis of this many Gaussian bumps per input.", keyword="count"),
    Option("width", float, "The bumps' width."),
    Option("low", float, "The first bump's centre. Default: each training set's least input, or 0 with no FILE."),
    Option("high", float, "The last bump's centre. Default: each training set's greatest input, or 1 with no FILE."),
)
SOLVER = (
    Option("solver", str, "gd or sgd. Default: least squares, Newton, or for mlp Adam."),
    Option("learning_rate", float, "The step size of gd, sgd or Adam."),
    Option("tol", float, "gd, sgd or Adam stops when the parameters move less than this."),
    Option("max_steps", int, "The step limit of gd or Adam."),
    Option("max_epochs", int, "The epoch limit of sgd."),
    Option("batch_size", int, "Rows per step of sgd."),
)


class Solver(NamedTuple):
    """One value of `--solver`."""

    constructor: str
    options: tuple[str, ...]


SOLVERS = {
    "gd": Solver("jaxsl.GradientDescent", ("learning_rate", "tol", "max_steps")),
    "sgd": Solver("jaxsl.SGD", ("learning_rate", "tol", "max_epochs", "batch_size")),
}

_L2 = Option("l2", float, "The ridge penalty. Default: 0.")
_NO_INTERCEPT = Option("no_intercept", bool, "Fit no constant term.", keyword="intercept", convert=operator.not_)
_LINEAR = (
    *BASIS,
    _L2,
    Option("l1", float, "The lasso penalty. Default: 0."),
    Option("standardize", bool, "Standardise every model's columns, after any basis, in each training set."),
    _NO_INTERCEPT,
    Option("penalize_intercept", bool, "Penalise it too."),
    *SOLVER,
)
_SHRINKAGE = Option("shrinkage", float, "Shrink the covariances of lda or qda, from 0 to 1.")
_GAUSSIAN = (
    Option("priors", str, "Class priors, in the sorted order of the labels.", metavar="P,P", convert=_priors),
    Option("ddof", int, "1 for unbiased class covariances. Default: 0."),
)

_TREE = (
    Option("max_depth", int, "A tree's depth limit. Default: none."),
    Option("min_leaf", float, "The fewest rows, or least weight, in a tree's leaf. Default: no limit."),
    Option(
        "max_features",
        int,
        "Columns that a node may split on. Default: all; in a forest a third, or for classes the root.",
    ),
)

DEFAULT_MODEL = "linear"
MODELS = {
    "linear": Entry("jaxsl.learners.linear.least_squares.LinearRegression", "regression", _LINEAR),
    "logistic": Entry("jaxsl.learners.linear.logistic.LogisticRegression", "classification", _LINEAR),
    "lda": Entry("jaxsl.learners.generative.discriminants.LDA", "classification", (_SHRINKAGE, *_GAUSSIAN)),
    "qda": Entry("jaxsl.learners.generative.discriminants.QDA", "classification", (_SHRINKAGE, *_GAUSSIAN)),
    "naive-bayes": Entry(
        "jaxsl.learners.generative.naive_bayes.NaiveBayes",
        "classification",
        (*_GAUSSIAN, Option("smoothing", float, "Added to the counts of categories. Default: 1.")),
        takes_categorical=True,
    ),
    "nearest-mean": Entry("jaxsl.learners.generative.discriminants.NearestMean", "classification"),
    "mlp": Entry(
        "jaxsl.learners.mlp.model.MLP",
        "either",
        (
            Option("hidden", str, "The width of each hidden layer of mlp. Default: 32.", "N,N", convert=_widths),
            Option("activation", str, "For mlp: tanh (default), relu, sigmoid, gelu or cos."),
            _L2,
            *SOLVER,
        ),
        default_solver="gd",
    ),
    "poisson": Entry("jaxsl.learners.linear.poisson.PoissonRegression", "regression", _LINEAR),
    "subset": Entry(
        "jaxsl.learners.subset.model.BestSubset",
        "either",
        (
            Option("size", int, "The number of columns that subset keeps.", required=True),
            Option("search", str, "For subset: all (default), or forward."),
        ),
    ),
    "knn": Entry(
        "jaxsl.learners.neighbors.model.NearestNeighbors",
        "either",
        (Option("k", int, "The neighbours of knn. Default: 5."),),
    ),
    "kernel": Entry(
        "jaxsl.learners.kernel.model.KernelRidge",
        "regression",
        (
            Option("kernel", str, "For kernel: gaussian (default), or laplace."),
            Option("width", float, "The kernel's width. Default: 1."),
            Option("l2", float, "For kernel, 1."),
            _NO_INTERCEPT,
        ),
    ),
    "tree": Entry("jaxsl.learners.tree.model.Tree", "either", _TREE),
    "forest": Entry(
        "jaxsl.learners.compose.bagging.forest",
        "either",
        (*_TREE, Option("members", int, "The trees of a forest. Default: 50.")),
    ),
}


def model_options() -> list[Option]:
    """Every model's options, each once, in the order of the table."""
    return list(dict.fromkeys(option for entry in MODELS.values() for option in entry.options))
