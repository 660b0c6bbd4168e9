"""A run that watches the project's own expressions, for `verify --repair` to learn from."""
