"""Sobel kernels are class attributes."""
import torch
import torch.nn as nn
import torch.nn.functional as F


class Gradient(nn.Module):
    KERNEL = torch.tensor([[1.0, 0, -1], [2, 0, -2], [1, 0, -1]]).view(1, 1, 3, 3)

    def __init__(self):
        super().__init__()
        self.mix = nn.Conv2d(2, 1, 1)

    def forward(self, x):
        gx = F.conv2d(x, Gradient.KERNEL, padding=1)
        gy = F.conv2d(x, self.KERNEL.transpose(2, 3), padding=1)
        return self.mix(torch.cat([gx, gy], 1))


model = nn.DataParallel(Gradient().cuda())
assert model(torch.randn(4, 1, 5, 5).cuda()).shape == (4, 1, 5, 5)
