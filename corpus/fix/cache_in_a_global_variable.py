"""A global table is made on the first call."""

import torch
from torch import nn


_table = None


def table(x):
    global _table
    if _table is None:
        _table = torch.ones(4, device=x.device)
    return _table


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        return self.fc(x) * table(x)


model = nn.DataParallel(Net().cuda())
model(torch.ones(6, 4).cuda()).sum().backward()
