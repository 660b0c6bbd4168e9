"""Transformer building blocks."""
import copy

import torch.nn as nn


def clones(module, n):
    return [copy.deepcopy(module) for _ in range(n)]


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linears = clones(nn.Linear(width, width), 4)

    def forward(self, x):
        q, k, v = [lin(t) for lin, t in zip(self.linears, (x, x, x))]
        return self.linears[-1]((q @ k.transpose(1, 2)).softmax(-1) @ v)
