"""A dict maps pyramid levels to heads that are also attributes."""
import torch
import torch.nn as nn
import torch.nn.functional as F


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.p3 = nn.Conv2d(2, 1, 1)
        self.p4 = nn.Conv2d(2, 1, 1)
        self.by_stride = {1: self.p3, 2: self.p4}

    def forward(self, x):
        return {s: head(F.avg_pool2d(x, s)) for s, head in self.by_stride.items()}


net = Heads().cuda()
out = nn.DataParallel(net)(torch.randn(4, 2, 4, 4).cuda())
assert out[2].shape == (4, 1, 2, 2)
assert sorted(net.state_dict()) == ["p3.bias", "p3.weight", "p4.bias", "p4.weight"]
