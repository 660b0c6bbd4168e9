"""A gradient hook reads a plain attribute."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.scale = torch.ones(4).cuda()

    def forward(self, x):
        out = self.fc(x)
        out.register_hook(lambda grad: grad * self.scale)
        return out


model = nn.DataParallel(Net().cuda())
model(torch.ones(6, 4).cuda()).sum().backward()
