"""Constructors store functions that reach the original's layers, in many spellings."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn


class Scaled(nn.Module):
    def __init__(self, scale=2.0, floor=0.1):
        super().__init__()
        fc = nn.Linear(4, 4)
        self.fc = fc
        self.floor = floor

        # Both settings come from the caller.
        self.project = lambda x, shift=0: (
            fc(x).clamp(min=floor) * scale + shift
        )  # never below the floor

    def forward(self, x):
        return self.project(x, shift=1)


class Shortcut(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        if inputs != outputs:
            self.resize = nn.Linear(inputs, outputs)
            self.skip = lambda x: self.resize(x)
        else:
            self.skip = lambda x: x
        self.fc = nn.Linear(inputs, outputs)

    def forward(self, x):
        return self.fc(x) + self.skip(x)


class Activated(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.slope = nn.Parameter(torch.ones(4))
        if kind == "swish":  # learned
            self.act = lambda x: x * torch.sigmoid(self.slope * x)
        elif kind == "relu":
            self.act = F.relu
        else:
            raise ValueError(f"unknown activation {kind}")

    def forward(self, x):
        return self.act(x)


class Optional(nn.Module):
    def __init__(self, gated):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.gate = None
        if gated:
            self.gate = lambda x: self.fc(x).sigmoid()

    def forward(self, x):
        return x if self.gate is None else x * self.gate(x)


class Steps(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.out = nn.Linear(4, 4)
        self.steps = [self.widen, lambda x: self.out(x).tanh()]
        self.last = self.out.forward
        self.tied = partial(F.linear, weight=self.fc.weight)

    def widen(self, x):
        return self.fc(x)

    def forward(self, x):
        for step in self.steps:
            x = step(x)
        return self.tied(self.last(x))


class Numbered:
    def __init__(self, module, prefix):
        self.module = module
        self.prefix = prefix

    def __getitem__(self, index):
        return getattr(self.module, self.prefix + str(index))


class Edges(nn.Module):
    def __init__(self):
        super().__init__()
        for i in range(2):
            self.add_module(f"edge_{i}", nn.Linear(4, 4))
        self.edges = Numbered(self, "edge_")

    def forward(self, x):
        return self.edges[0](x) + self.edges[1](x)


torch.manual_seed(0)
net = nn.Sequential(
    Scaled(3.0),
    Shortcut(4, 4),
    Activated("swish"),
    Activated("relu"),
    Optional(True),
    Optional(False),
    Steps(),
    Edges(),
    Shortcut(4, 2),
).cuda()
x = torch.randn(8, 4).cuda()
assert torch.allclose(nn.DataParallel(net)(x), net(x), atol=1e-4)
assert len(net.state_dict()) == 22
