"""With no device given, a helper works wherever the tensor that it was handed is."""

import torch
from torch import nn


def waves(steps, bands=None, device=None):
    if bands is None:
        bands = torch.arange(1.0, 5.0, device=device)
    elif device is None:
        device = bands.device
    return torch.arange(steps, device=device)[:, None] * bands


class Positions(nn.Module):
    def __init__(self, cached):
        super().__init__()
        self.register_buffer("bands", torch.arange(1.0, 5.0))
        if not cached:
            self.bands = None

    def forward(self, x):
        return x + waves(x.size(1), self.bands).sin()


assert nn.DataParallel(Positions(True).cuda())(torch.ones(4, 3, 4)).shape == (4, 3, 4)
