"""A folder for each learner, with its models, numerics, fast paths, saved names and command-line entries."""
