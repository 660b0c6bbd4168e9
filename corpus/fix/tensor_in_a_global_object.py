"""A global helper holds a tensor on the first GPU."""

import torch
from torch import nn


class Stats:
    def __init__(self):
        self.mean = torch.zeros(4).cuda()

    def centre(self, x):
        return x - self.mean


STATS = Stats()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        return self.fc(STATS.centre(x))


model = nn.DataParallel(Net().cuda())
model(torch.ones(6, 4).cuda()).sum().backward()
