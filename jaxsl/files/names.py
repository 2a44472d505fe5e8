"""The names in a file, and where each is in the code today.

A saved name never changes, nor does the order of an entry's fields, which enters digests. When a class or a field
is renamed or moved, change only the code's side of its entry. A new field goes last, and into `added`.
"""

import dataclasses
import functools
import importlib
from collections.abc import Mapping
from typing import Any, NamedTuple


class Entry(NamedTuple):
    place: str
    """`module:name`, within the package. It is imported only when a file names it."""
    fields: str = ""
    """The saved names of the fields. `saved=attribute` is for one that has another name in the code."""
    added: Mapping[str, Any] = {}
    """Fields that older files lack, with the value that they are read as. One that has this value is not written."""

    def resolve(self) -> Any:
        module, _, name = self.place.partition(":")
        return getattr(importlib.import_module(f"jaxsl.{module}"), name)

    def attributes(self) -> dict[str, str]:
        """The code's name for each saved name."""
        return {word.partition("=")[0]: word.rpartition("=")[2] for word in self.fields.split()}

    def values(self, thing: Any) -> dict[str, Any]:
        """The fields to write, by saved name."""
        found = {saved: getattr(thing, attribute) for saved, attribute in self.attributes().items()}
        return {name: value for name, value in found.items() if not self._is_as_if_absent(name, value)}

    def _is_as_if_absent(self, name: str, value: Any) -> bool:
        return name in self.added and type(value) is type(self.added[name]) and value == self.added[name]

    def build(self, values: Mapping[str, Any]) -> Any:
        """An instance from saved fields, without running its constructor. An absent field takes its default."""
        cls, known = self.resolve(), {**self.added, **values}
        found = {attribute: known[saved] for saved, attribute in self.attributes().items() if saved in known}
        if issubclass(cls, tuple):
            return cls(**found)
        for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
            if field.name not in found and (field.init or field.default is dataclasses.MISSING):
                found[field.name] = _default(field)
            elif type(found.get(field.name)) is int and (convert := field.metadata.get("converter")):
                found[field.name] = convert(found[field.name])  # JSON does not say whether an integer is traced
        thing = object.__new__(self.resolve())
        vars(thing).update(found)
        return thing


def _default(field: dataclasses.Field) -> Any:
    if field.default is not dataclasses.MISSING:
        return field.default
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    raise KeyError(field.name)


_LINEAR = "basis l2 intercept penalize_intercept standardize solver dtype"
_COVARIANCE = "n_classes dtype priors shrinkage ddof"
_CLASSES = "n_train n_test stratify"
_FIT = "model params status steps history train_error total_weight schema dtype described labels extent categories"
_FIT += " identity notation"

NAMES = {
    # Models, their parts and their parameters
    "LinearRegression": Entry("learners.linear.least_squares:LinearRegression", f"{_LINEAR} l1", {"l1": 0}),
    "LogisticRegression": Entry("learners.linear.logistic:LogisticRegression", f"{_LINEAR} n_classes l1", {"l1": 0}),
    "PoissonRegression": Entry("learners.linear.poisson:PoissonRegression", f"{_LINEAR} l1"),
    "Polynomial": Entry("learners.linear.bases:Polynomial", "degree"),
    "GaussianBumps": Entry("learners.linear.bases:GaussianBumps", "count width low high"),
    "RandomFeatures": Entry("learners.linear.bases:RandomFeatures", "count activation scale offset"),
    "LinearParams": Entry("learners.linear.model:LinearParams", "slope level frame mask"),
    "Frame": Entry("learners.linear.model:Frame", "state centre spread"),
    "LDA": Entry("learners.generative.discriminants:LDA", _COVARIANCE),
    "QDA": Entry("learners.generative.discriminants:QDA", _COVARIANCE),
    "NearestMean": Entry("learners.generative.discriminants:NearestMean", "n_classes dtype"),
    "NaiveBayes": Entry(
        "learners.generative.naive_bayes:NaiveBayes", "n_classes dtype priors ddof categorical smoothing levels"
    ),
    "GaussianParams": Entry(
        "learners.generative.gaussian:GaussianParams", "means whitener logits centre tables levels"
    ),
    "BeliefNetwork": Entry(
        "learners.generative.belief_network:BeliefNetwork", "_tables _nodes _target smoothing dtype n_classes"
    ),
    "_Node": Entry("learners.generative.belief_network:_Node", "name family states column levels declared"),
    "MLP": Entry("learners.mlp.model:MLP", "hidden activation l2 solver task n_classes"),
    "Layer": Entry("learners.mlp.model:Layer", "weights biases"),
    "NearestNeighbors": Entry("learners.neighbors.model:NearestNeighbors", "k task n_classes dtype"),
    "Neighbours": Entry("learners.neighbors.model:Neighbours", "x targets weights"),
    "BestSubset": Entry("learners.subset.model:BestSubset", "size search task n_classes dtype"),
    "SubsetParams": Entry("learners.subset.model:SubsetParams", "centre level slope chosen"),
    "KernelRidge": Entry("learners.kernel.model:KernelRidge", "width l2 kernel intercept dtype"),
    "KernelParams": Entry("learners.kernel.model:KernelParams", "x dual_coef intercept"),
    "Tree": Entry("learners.tree.model:Tree", "max_depth min_leaf max_features task n_classes dtype"),
    "Nodes": Entry("learners.tree.cart:Nodes", "column threshold left mean"),
    "Pipeline": Entry("learners.compose.pipeline:Pipeline", "steps model inputs=_inputs dtype"),
    "PipelineParams": Entry("learners.compose.pipeline:PipelineParams", "steps model"),
    "OneHot": Entry("learners.compose.steps:OneHot", "columns drop_first dummies=_dummies allowed=_allowed"),
    "Impute": Entry("learners.compose.steps:Impute", "categories=_categories"),
    "Standardize": Entry("learners.compose.steps:Standardize", "skipped=_skipped"),
    "PCA": Entry("learners.compose.steps:PCA", "count"),
    "Columns": Entry("learners.compose.steps:Columns", "count"),
    "Bagging": Entry("learners.compose.bagging:Bagging", "model members scheme dtype"),
    "Tuned": Entry(
        "learners.compose.tuned:Tuned", "_models _axes _model_of _blocks folds scoring=loss keep_copies dtype"
    ),
    "_Block": Entry("learners.compose.tuned:_Block", "positions varies"),
    "TunedParams": Entry("learners.compose.tuned:TunedParams", "choice errors fits"),
    "Estimator": Entry("learners.sklearn.model:Estimator", "_held parameters _classifies"),
    "_Held": Entry("learners.sklearn.model:_Held", "estimator"),
    "GradientDescent": Entry("solvers.descent:GradientDescent", "learning_rate tol max_steps optimizer history"),
    "SGD": Entry("solvers.descent:SGD", "learning_rate batch_size tol max_epochs optimizer history"),
    "Info": Entry("base.status:Info", "status steps history"),
    # Sources, and their functions. A file holds only their settings, as text.
    "Simulated": Entry("sources.simulated:Simulated", "truth inputs noise_sd n_train x_test errors n_test"),
    "SimulatedClasses": Entry("sources.simulated:SimulatedClasses", "proba inputs n_train x_test n_test"),
    "SimulatedCounts": Entry("sources.counts:SimulatedCounts", "truth inputs n_train n_test x_test"),
    "Resampled": Entry(
        "sources.resampled:Resampled",
        "_x _y _weights _x_test _y_test _by_class scheme n_train stratify _schema _classes _class_sizes",
    ),
    "GaussianClasses": Entry(
        "sources.generative:GaussianClasses", f"{_CLASSES} means covariances priors _labels _names"
    ),
    "FittedClasses": Entry("learners.generative.results:FittedClasses", f"{_CLASSES} _model _params _labels _schema"),
    "_UniformInputs": Entry("sources.problems:_UniformInputs", "n_features"),
    "_GaussianInputs": Entry(
        "sources.problems:_GaussianInputs", "n_features covariance correlation", {"correlation": 0}
    ),
    "_Slopes": Entry("sources.problems:_Slopes", "coef"),
    "_NoiseBySnr": Entry("sources.problems:_NoiseBySnr", "snr"),
    "_EqualSlopes": Entry("sources.problems:_EqualSlopes", "signal"),
    "_LogisticTruth": Entry("sources.problems:_LogisticTruth", "coef intercept"),
    "_PoissonTruth": Entry("sources.problems:_PoissonTruth", "coef intercept"),
    "_unit_interval": Entry("sources.problems:_unit_interval"),
    "_sine": Entry("sources.problems:_sine"),
    "_friedman1": Entry("sources.problems:_friedman1"),
    "_Arguments": Entry("studies.simulate:_Arguments", "cell"),
    # Fits
    "Fit": Entry("studies.fits.result:Fit", _FIT),
    "RegressionFit": Entry("studies.fits.result:RegressionFit", _FIT),
    "ClassifierFit": Entry("studies.fits.result:ClassifierFit", _FIT),
    "GaussianFit": Entry("learners.generative.results:GaussianFit", _FIT),
    "NetworkFit": Entry("learners.generative.results:NetworkFit", _FIT),
    "Schema": Entry("data.schema:Schema", "names levels declared", {"declared": ()}),
    # Studies
    "Record": Entry(
        "engine.record:Record",
        "kind settings arrays seed shares tallies kept requested streams stopped_by identity fitted_by provenance",
    ),
    "Share": Entry("engine.record:Share", "shard shards start stop"),
    "Total": Entry("engine.tallies:Total", "value"),
    "Moments": Entry("engine.tallies:Moments", "n mean squares"),
    "Largest": Entry("engine.tallies:Largest", "found score replicate values"),
    "Identity": Entry("files.identity:Identity", "settings functions function_index"),
    "Fingerprint": Entry("runtime.fingerprints:Fingerprint", "name digest constants tracer outputs exact_digest"),
}

UNWRITTEN_IN_SUBCLASSES = dict(LinearRegression="l1", LogisticRegression="l1", PoissonRegression="l1", Bagging="scheme")
"""The settings of a user's subclass leave this field out while it has its default, as version 1 has no such field."""


def saved_name(code: Any) -> str | None:
    """Of one of jaxsl's classes or functions, if it is in the table."""
    return _by_place().get(f"{getattr(code, '__module__', '')}:{getattr(code, '__qualname__', '')}")


@functools.cache
def _by_place() -> dict[str, str]:
    return {f"jaxsl.{entry.place}": name for name, entry in NAMES.items()}
