"""Every public name, as `jaxsl.<name>`. `__init__.py` reads these imports to load each name when it is first used."""

from jaxsl import decision
from jaxsl.core.disk_cache import cache_compilations
from jaxsl.decision import bayes_error, decide, posterior
from jaxsl.models.bagging import Bagging
from jaxsl.models.base import Model
from jaxsl.models.best_subset import BestSubset
from jaxsl.models.generative.belief_network import BeliefNetwork
from jaxsl.models.generative.discriminants import LDA, QDA, NearestMean
from jaxsl.models.generative.naive_bayes import NaiveBayes
from jaxsl.models.kernel_ridge import KernelRidge
from jaxsl.models.linear.bases import GaussianBumps, Polynomial
from jaxsl.models.linear.linear_regression import LinearRegression
from jaxsl.models.linear.logistic_regression import LogisticRegression
from jaxsl.models.linear.poisson_regression import PoissonRegression
from jaxsl.models.linear.random_features import RandomFeatures
from jaxsl.models.mlp import MLP
from jaxsl.models.neighbours import NearestNeighbors
from jaxsl.models.pipeline import Pipeline
from jaxsl.models.steps import PCA, Columns, Impute, OneHot, Standardize
from jaxsl.models.tree import Tree
from jaxsl.solvers.descent import SGD, GradientDescent
from jaxsl.solvers.status import Info, Status
from jaxsl.sources import problems
from jaxsl.sources.base import Source, TestSet
from jaxsl.sources.resampled import Resampled
from jaxsl.sources.simulated import Simulated, SimulatedClasses
from jaxsl.sources.split import train_test_split
from jaxsl.studies.estimation.estimator_study import estimator_study
from jaxsl.studies.files import load, merge
from jaxsl.studies.fits import metrics, outliers
from jaxsl.studies.fits.fit import FitError, FitWarning, fit
from jaxsl.studies.fits.result import Fit
from jaxsl.studies.selection import features, tuning
from jaxsl.studies.selection.cross_validate import cross_validate
from jaxsl.studies.selection.tuned import Tuned
from jaxsl.studies.simulate import simulate
from jaxsl.studies.variance.bias_variance import bias_variance
from jaxsl.studies.variance.decompose import decompose
from jaxsl.studies.variance.exact import exact_bias_variance
from jaxsl.studies.variance.replay import replay
from jaxsl.studies.variance.result import Study
from jaxsl.studies.variance.variance_sources import variance_sources

__all__ = [
    "LDA",
    "MLP",
    "PCA",
    "QDA",
    "SGD",
    "Bagging",
    "BeliefNetwork",
    "BestSubset",
    "Columns",
    "Fit",
    "FitError",
    "FitWarning",
    "GaussianBumps",
    "GradientDescent",
    "Impute",
    "Info",
    "KernelRidge",
    "LinearRegression",
    "LogisticRegression",
    "Model",
    "NaiveBayes",
    "NearestMean",
    "NearestNeighbors",
    "OneHot",
    "Pipeline",
    "PoissonRegression",
    "Polynomial",
    "RandomFeatures",
    "Resampled",
    "Simulated",
    "SimulatedClasses",
    "Source",
    "Standardize",
    "Status",
    "Study",
    "TestSet",
    "Tree",
    "Tuned",
    "bayes_error",
    "bias_variance",
    "cache_compilations",
    "cross_validate",
    "decide",
    "decision",
    "decompose",
    "estimator_study",
    "exact_bias_variance",
    "features",
    "fit",
    "load",
    "merge",
    "metrics",
    "outliers",
    "posterior",
    "problems",
    "replay",
    "simulate",
    "train_test_split",
    "tuning",
    "variance_sources",
]
