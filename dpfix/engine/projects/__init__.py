"""Finds a project's root and its files, on disk or in git."""
