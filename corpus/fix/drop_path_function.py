"""Stochastic depth draws its keep mask on the CPU in a free function."""
import torch
import torch.nn as nn


def drop_path(x, rate, training):
    if not training or rate == 0:
        return x
    keep = 1 - rate
    mask = torch.empty((x.shape[0],) + (1,) * (x.ndim - 1)).bernoulli_(keep)
    x = x / keep
    x *= mask
    return x


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 3, padding=1)

    def forward(self, x):
        return x + drop_path(self.conv(x), 0.2, self.training)


model = nn.DataParallel(nn.Sequential(Block(), Block()).cuda())
assert model(torch.randn(8, 3, 4, 4).cuda()).shape == (8, 3, 4, 4)
