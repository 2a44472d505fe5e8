"""What is here only for the past: workarounds for old versions of JAX, and released names that the code has outgrown.

Each workaround names the version of JAX that ends it. Delete it when pyproject.toml requires that version.
"""
