"""Replicas share the dict in which forward keeps its masks."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.masks = dict()

    def forward(self, x):
        mask = self.masks.get(x.size(1))
        if mask is None:
            mask = self.masks[x.size(1)] = x.new_ones(x.size(1))
        return self.fc(x) * mask


model = nn.DataParallel(Net().cuda())
model(torch.ones(6, 4).cuda()).sum().backward()
