"""Runs the checks in one process or several."""
