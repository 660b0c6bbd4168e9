"""DPF303: forward stores a number on a child, and the loss reads it from the original through a list."""
import torch
from torch import nn

class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = None

    def forward(self, x):
        self.scale = 12 // x.size(1)
        return x

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Sequential(Head())])
        self.heads = [b[0] for b in self.blocks if isinstance(b[0], Head)]

    def forward(self, x):
        for b in self.blocks:
            x = b(x)
        return x

def loss(out, model):
    return sum(out.sum() / head.scale for head in model.heads)

net = Net().cuda()
loss(nn.DataParallel(net)(torch.ones(4, 3).cuda()), net)
