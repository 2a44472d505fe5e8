"""Checks of arguments, and users' arrays and frames as NumPy arrays with a `Schema` and a `Target`."""
