"""Bayes decisions: posteriors, costs and rejection, thresholds, the Bayes error, and hyperplanes."""

from jaxsl.decision.hyperplane import Hyperplane
from jaxsl.decision.optimum import Estimate, bayes_error, bayes_risk
from jaxsl.decision.rule import conditional_risk, decide, error_probability, posterior
from jaxsl.decision.thresholds import RejectionCurve, Threshold, best_threshold, rejection_curve

__all__ = [
    "Estimate",
    "Hyperplane",
    "RejectionCurve",
    "Threshold",
    "bayes_error",
    "bayes_risk",
    "best_threshold",
    "conditional_risk",
    "decide",
    "error_probability",
    "posterior",
    "rejection_curve",
]
