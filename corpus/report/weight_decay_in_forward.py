"""An L2 penalty over self.parameters() is silently zero in a replica."""
import torch
import torch.nn as nn


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 1)

    def forward(self, x, y):
        penalty = 0
        for name, p in self.named_parameters():
            if "weight" in name:
                penalty = penalty + p.pow(2).sum()
        return (self.fc(x).squeeze(1) - y) ** 2 + penalty


net = Regressor().cuda()
x, y = torch.randn(8, 4).cuda(), torch.randn(8).cuda()
assert torch.allclose(nn.DataParallel(net)(x, y), net(x, y), atol=1e-5)
