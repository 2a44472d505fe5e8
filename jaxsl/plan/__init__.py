"""From a grid to the jobs that fit it, for studies and folds alike."""
