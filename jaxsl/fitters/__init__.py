"""Fitting a group of cells to a chunk of training sets: the contract, the table, and a file for each fast path."""
