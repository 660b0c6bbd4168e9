"""Datasets, loaders and the batches that they give."""
