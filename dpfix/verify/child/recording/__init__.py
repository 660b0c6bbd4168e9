"""Keeps a run's numbers, free of the differences that come with any data parallelism."""
