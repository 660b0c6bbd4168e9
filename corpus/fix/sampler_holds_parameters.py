"""A helper object holds the module's Parameters, and draws its noise on the CPU."""

import torch
import torch.nn.functional as F
from torch import nn


class Posterior:
    def __init__(self, mean, spread):
        self.mean = mean
        self.spread = spread

    def draw(self):
        noise = torch.randn(self.spread.size())
        return self.mean + self.spread * noise


class NoisyLinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.Parameter(torch.ones(2, 4))
        self.spread = nn.Parameter(torch.ones(2, 4))
        self.posterior = Posterior(self.mean, self.spread)

    def forward(self, x):
        return F.linear(x, self.posterior.draw())


model = nn.DataParallel(NoisyLinear().cuda())
model(torch.ones(6, 4).cuda()).sum().backward()
assert all(weight.grad is not None for weight in model.parameters())
