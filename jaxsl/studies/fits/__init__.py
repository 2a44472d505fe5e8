"""One fit to one data set, and what can be asked of it."""
