"""The `jaxsl` command."""
