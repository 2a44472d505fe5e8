"""Linear and logistic regression, and their bases."""
