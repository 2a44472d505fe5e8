"""Simulation studies of a model's coefficients."""
