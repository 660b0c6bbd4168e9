"""A global dict caches a ramp on the GPU of the first replica to need it."""

import torch
from torch import nn


_cache = {}


def ramp(x):
    n = x.size(1)
    if n not in _cache:
        _cache[n] = torch.arange(n, device=x.device).float()
    return _cache[n]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        return self.fc(x) + ramp(x)


model = nn.DataParallel(Net().cuda())
model(torch.ones(6, 4).cuda()).sum().backward()
