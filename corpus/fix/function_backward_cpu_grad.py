"""A custom autograd Function builds its gradient gate on the CPU."""
import torch
import torch.nn as nn


class Binarize(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sign()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        gate = torch.ones(x.shape).to("cuda:0")
        return grad * gate * (x.abs() <= 1)


class BinaryNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 3)

    def forward(self, x):
        return Binarize.apply(self.fc(x))


net = BinaryNet().cuda()
nn.DataParallel(net)(torch.randn(8, 4).cuda()).sum().backward()
assert net.fc.weight.grad is not None
