"""Tensors: how they are made, moved, reshaped and combined."""
