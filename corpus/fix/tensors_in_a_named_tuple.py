"""The statistics are fields of a named tuple."""

import collections

import torch
from torch import nn


Stats = collections.namedtuple("Stats", "mean std")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.stats = Stats(torch.zeros(4), std=torch.ones(4))

    def forward(self, x):
        return self.fc((x - self.stats.mean) / self.stats.std)


model = nn.DataParallel(Net().cuda())
model(torch.ones(6, 4).cuda()).sum().backward()
