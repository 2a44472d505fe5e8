"""Workarounds for faults in some versions of JAX.

Each workaround names the version of JAX that ends it. Delete it when pyproject.toml requires that version.
"""
