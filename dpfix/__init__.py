"""Repairs PyTorch code that runs on one GPU and breaks on several."""
