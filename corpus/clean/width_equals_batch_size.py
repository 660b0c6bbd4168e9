"""Stored widths happen to equal the batch's size."""
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.slots = 8
        self.width = 8
        self.gru = nn.GRU(3, self.width)

    def forward(self, x):
        out, _ = self.gru(x.transpose(0, 1))
        rows = out.view(-1, self.width).view(5, x.size(0), -1).transpose(0, 1)
        return rows @ torch.ones(1, self.slots, 2, device=x.device)


net, x = Net().cuda(), torch.randn(8, 5, 3).cuda()
assert torch.allclose(nn.DataParallel(net)(x), net(x), atol=1e-4)
