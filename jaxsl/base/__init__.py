"""The contracts: all that jaxsl can ask of a model, a source or a fast path."""
