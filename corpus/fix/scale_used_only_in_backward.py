"""Only the backward pass computes with the scale."""

import torch
from torch import nn


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.scale, None


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.scale = torch.ones(4)

    def forward(self, x):
        return Scale.apply(self.fc(x), self.scale)


model = nn.DataParallel(Net().cuda())
model(torch.ones(6, 4).cuda()).sum().backward()
