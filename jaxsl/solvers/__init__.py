"""Minimisers and the status codes they return. They know nothing of particular models."""
