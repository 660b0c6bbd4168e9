"""A flag and a parameter are initialised in forward."""
import torch
import torch.nn as nn


class ActNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(3))
        self.ready = False

    def forward(self, x):
        if not self.ready:
            self.shift.data.copy_(-x.mean(0))
            self.ready = True
        return x + self.shift


net = ActNorm().cuda()
model = nn.DataParallel(net)
model(torch.randn(8, 3).cuda())
before = net.shift.detach().clone()
model(torch.randn(8, 3).cuda())
assert torch.equal(before, net.shift)
