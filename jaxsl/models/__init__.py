"""The model contract, the bases, and one file per model."""
