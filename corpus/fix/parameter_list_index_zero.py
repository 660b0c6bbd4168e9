"""The initial state is built from list(self.parameters())[0]."""
import torch
import torch.nn as nn


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(3, 5)

    def initial(self, n):
        weight = list(self.parameters())[0].data
        return weight.new(n, 5).zero_()

    def forward(self, x):
        h = self.initial(len(x))
        for step in x.unbind(1):
            h = self.cell(step, h)
        return h


model = nn.DataParallel(Reader().cuda())
assert model(torch.randn(8, 4, 3).cuda()).shape == (8, 5)
