"""Anchor boxes."""
import torch


class PriorBox:
    def __init__(self, size):
        self.size = size

    def make(self):
        cells = [[(i + 0.5) / self.size, 1 / self.size] for i in range(self.size)]
        return torch.Tensor(cells).clamp_(0, 1)
