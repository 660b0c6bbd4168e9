"""A helper object makes its points on the first call."""

import torch
from torch import nn


class Grid:
    def __init__(self):
        self.points = None

    def __call__(self, x):
        if self.points is None:
            self.points = torch.ones(4, device=x.device)
        return self.points


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.grid = Grid()

    def forward(self, x):
        return self.fc(x) * self.grid(x)


model = nn.DataParallel(Net().cuda())
model(torch.ones(6, 4).cuda()).sum().backward()
