"""Linear and logistic regression, their bases and their shortcuts."""
