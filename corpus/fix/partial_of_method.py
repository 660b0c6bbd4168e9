"""A partial holds a bound method of the original."""
import torch
import torch.nn as nn
from functools import partial


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 3)
        self.half_step = partial(self.step, rate=0.5)

    def step(self, x, rate):
        return x + rate * self.fc(x)

    def forward(self, x):
        return self.half_step(self.half_step(x))


net = Mixer().cuda()
x = torch.randn(8, 3).cuda()
assert torch.allclose(nn.DataParallel(net)(x), net(x), atol=1e-4)
