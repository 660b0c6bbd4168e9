"""Rotary cos and sin tables are stored together as a tuple."""
import torch
import torch.nn as nn


def rope_tables(length, dim):
    angle = torch.outer(torch.arange(length).float(), 100.0 ** -torch.linspace(0, 1, dim))
    return angle.cos().cuda(), angle.sin().cuda()


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.q = nn.Linear(4, 4)
        self.rope = rope_tables(16, 2)

    def forward(self, x):
        cos, sin = self.rope
        n = x.size(1)
        a, b = self.q(x).chunk(2, -1)
        return torch.cat([a * cos[:n] - b * sin[:n], a * sin[:n] + b * cos[:n]], -1)


model = nn.DataParallel(Rotary().cuda())
assert model(torch.randn(4, 5, 4).cuda()).shape == (4, 5, 4)
