"""Sources of training sets: simulated, resampled, and the built-in problems."""
