"""A mask is made on the CPU, and saved for the backward pass."""

import torch
from torch import nn


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        mask = torch.ones(4)
        ctx.save_for_backward(x, mask)
        return x.clone(), x.clone()

    @staticmethod
    def backward(ctx, grad, other):
        x, mask = ctx.saved_tensors
        return grad * mask + other


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        return Scale.apply(self.fc(x))[0]


model = nn.DataParallel(Net().cuda())
model(torch.ones(6, 4).cuda()).sum().backward()
