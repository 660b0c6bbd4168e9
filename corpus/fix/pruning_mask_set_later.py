"""A pruning mask is stored by a setter method after construction."""
import torch
import torch.nn as nn
import torch.nn.functional as F


class MaskedLinear(nn.Linear):
    def __init__(self, *args):
        super().__init__(*args)
        self.mask = None

    def prune(self, threshold):
        self.mask = (self.weight.detach().abs() > threshold).float()

    def forward(self, x):
        weight = self.weight if self.mask is None else self.weight * self.mask
        return F.linear(x, weight, self.bias)


net = nn.Sequential(MaskedLinear(5, 4), MaskedLinear(4, 2)).cuda()
for layer in net:
    layer.prune(0.1)
x = torch.randn(8, 5).cuda()
assert torch.allclose(nn.DataParallel(net)(x), net(x), atol=1e-5)
