"""Safe fix self.table.device: the same flag puts the Parameter on the GPU in the constructor."""
import torch
from torch import nn

class Table(nn.Module):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu
        start = torch.zeros(3)
        if self.gpu:
            start = start.cuda()
        self.table = nn.Parameter(start)

    def forward(self, x):
        pad = torch.zeros(3)
        if self.gpu:
            pad = pad.cuda()
        return x + self.table + pad

Table(torch.cuda.is_available())(torch.ones(4, 3).cuda())
