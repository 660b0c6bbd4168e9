"""The key of the cache has the device in it, as text."""

import torch
from torch import nn


_cache = {}


def ramp(x):
    k = (str(x.device), str(x.size()))
    if k not in _cache:
        _cache[k] = torch.arange(x.size(1), device=x.device).float()
    return _cache[k]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        return self.fc(x) + ramp(x)


model = nn.DataParallel(Net().cuda())
model(torch.ones(6, 4).cuda()).sum().backward()
