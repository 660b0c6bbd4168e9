"""The mean is a field of a dataclass."""

from dataclasses import dataclass

import torch
from torch import nn


@dataclass
class Stats:
    mean: torch.Tensor
    scale: float = 2.0


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.stats = Stats(torch.zeros(4))

    def forward(self, x):
        return self.fc((x - self.stats.mean) * self.stats.scale)


model = nn.DataParallel(Net().cuda())
model(torch.ones(6, 4).cuda()).sum().backward()
