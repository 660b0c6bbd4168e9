"""Data-dependent initialisation writes through .data and a flag in forward."""
import torch
import torch.nn as nn


class ActNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(4))
        self.ready = False

    def forward(self, x):
        if not self.ready:
            self.bias.data = -x.mean(0).detach()
            self.ready = True
        return x + self.bias


model = nn.DataParallel(ActNorm().cuda())
model(torch.full((8, 4), 2.0).cuda())
out = model(torch.full((8, 4), 5.0).cuda())
assert torch.allclose(out.cpu(), torch.full((8, 4), 3.0))
