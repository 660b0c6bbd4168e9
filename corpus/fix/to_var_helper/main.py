"""One to_var helper serves both the training loop and forward."""
import torch
import torch.nn as nn

from helpers import *


class SentenceVae(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.Linear(5, 2)
        self.logv = nn.Linear(5, 2)

    def forward(self, h):
        z = to_var(torch.randn([h.size(0), 2]))
        return z * torch.exp(0.5 * self.logv(h)) + self.mean(h)


model = nn.DataParallel(SentenceVae().cuda())
assert model(to_var(torch.randn(8, 5))).shape == (8, 2)
