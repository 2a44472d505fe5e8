"""Cross-validation, and the choices that rest on it."""
