"""Models of the joint distribution: the Gaussian classifiers and belief networks."""
