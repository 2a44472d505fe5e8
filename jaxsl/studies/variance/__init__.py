"""Bias and variance over many training sets."""
