"""No finding: every placeholder is overwritten before it is read."""
import torch
from torch import nn

class Roll(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(3, 3)

    def forward(self, x, start):
        steps = x.size(1)
        states = [torch.empty(0)] * (steps + 1)
        states[0] = start
        for t in range(steps):
            states[t + 1] = self.cell(x[:, t], states[t])
        return torch.stack(states[1:], dim=1)

nn.DataParallel(Roll().cuda())(torch.ones(4, 5, 3).cuda(), torch.ones(4, 3).cuda())
