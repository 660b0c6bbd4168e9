"""Compares what two runs print and write."""
