"""A base class needs a weight, and its subclasses have none under one name."""
import torch
from torch import nn


class Base(nn.Module):
    def blank(self):
        return next(self.parameters()).new_zeros(2)

    def forward(self, x):
        return self.head(x) + self.blank()


class Shallow(Base):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 2)


class Deep(Base):
    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))


for kind in (Shallow, Deep):
    assert nn.DataParallel(kind().cuda())(torch.ones(6, 4).cuda()).shape == (6, 2)
