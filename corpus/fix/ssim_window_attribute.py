"""An SSIM-style loss passes a plain Gaussian window to a helper."""
import math

import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.autograd import Variable


def make_window(size, channels):
    line = torch.Tensor([math.exp(-((i - size // 2) ** 2) / 2) for i in range(size)])
    grid = line[:, None].mm(line[None]) / line.sum() ** 2
    return Variable(grid.expand(channels, 1, size, size).contiguous())


def local_mean(image, window):
    return F.conv2d(image, window, padding=1, groups=image.size(1))


class Similarity(nn.Module):
    def __init__(self):
        super().__init__()
        self.window = make_window(3, 2).cuda()

    def forward(self, a, b):
        return (local_mean(a, self.window) - local_mean(b, self.window)).abs().mean((1, 2, 3))


loss = nn.DataParallel(Similarity())
a = torch.rand(4, 2, 5, 5).cuda()
assert loss(a, a).sum().item() == 0
