"""The process that executes the user's code."""
