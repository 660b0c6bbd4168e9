"""A utility in another file asks a replica for its first parameter."""
import torch
import torch.nn as nn

from util import device_of


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.tok = nn.Embedding(20, 4)
        self.pos = nn.Embedding(9, 4)

    def forward(self, ids):
        where = torch.arange(ids.size(1), device=device_of(self))
        return self.tok(ids) + self.pos(where)


model = nn.DataParallel(Positions().cuda())
assert model(torch.randint(20, (8, 5)).cuda()).shape == (8, 5, 4)
