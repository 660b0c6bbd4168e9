"""Encoder and decoder lists are made by one tuple assignment and grown with +=."""
import torch
import torch.nn as nn


class UNet(nn.Module):
    def __init__(self, widths=(2, 4, 6)):
        super().__init__()
        self.down, self.up = [], []
        for a, b in zip(widths, widths[1:]):
            self.down += [nn.Conv1d(a, b, 1)]
            self.up.insert(0, nn.Conv1d(b, a, 1))
        self.head = nn.Conv1d(widths[0], 1, 1)

    def forward(self, x):
        skips = []
        for layer in self.down:
            skips.append(x)
            x = layer(x)
        for layer in self.up:
            x = layer(x) + skips.pop()
        return self.head(x)


net = UNet().cuda()
assert nn.DataParallel(net)(torch.randn(4, 2, 5).cuda()).shape == (4, 1, 5)
assert len(list(net.parameters())) == 10
