"""The constructor picks forward by assigning a bound method."""
import torch
import torch.nn as nn


class Block(nn.Module):
    def __init__(self, pre_norm):
        super().__init__()
        self.norm = nn.LayerNorm(4)
        self.fc = nn.Linear(4, 4)
        self.forward = self.forward_pre if pre_norm else self.forward_post

    def forward_pre(self, x):
        return x + self.fc(self.norm(x))

    def forward_post(self, x):
        return self.norm(x + self.fc(x))


net = nn.Sequential(Block(True), Block(False)).cuda()
x = torch.randn(8, 4).cuda()
assert torch.allclose(nn.DataParallel(net)(x), net(x), atol=1e-5)
