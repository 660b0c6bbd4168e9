"""Plain containers of registered layers, built in the ways that a property can stand in for."""

import torch
from torch import nn


class Appended(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = []
        self.first = nn.Linear(4, 4)
        self.stages.append(self.first)
        self.second = nn.Linear(4, 4)
        self.stages.append(self.second)

    def forward(self, x):
        for stage in self.stages:
            x = stage(x)
        return x


class Deep(nn.Module):
    def __init__(self, deep):
        super().__init__()
        self.stem = nn.Linear(4, 4)
        self.blocks = [self.stem]
        if deep:
            self.extra = nn.Linear(4, 4)
            self.blocks.append(self.extra)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class Tasks(nn.Module):
    def __init__(self, tasks):
        super().__init__()
        self.heads = {}
        for task in tasks:
            head = nn.Linear(4, 4)
            self.add_module("head_" + task, head)
            self.heads[task] = head

    def forward(self, x):
        return sum(head(x) for head in self.heads.values())


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.registered = nn.ModuleList()
        self.branches = []
        for _ in range(2):
            branch = nn.Linear(4, 4)
            self.branches.append(branch)
            self.registered.append(branch)

    def forward(self, x):
        return self.branches[0](x) + self.branches[1](x)


class Sliced(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = [nn.Linear(4, 4)]
        self.layers += [nn.Tanh(), nn.Linear(4, 4)]
        self.body = nn.Sequential(*self.layers)

    def forward(self, x):
        return self.layers[0](x) + self.body(x)


class Numbered(nn.Module):
    def __init__(self, depth):
        super().__init__()
        for i in range(depth):
            setattr(self, f"fc{i}", nn.Linear(4, 4))
        self.fcs = [getattr(self, f"fc{i}") for i in range(depth)]

    def forward(self, x):
        for fc in self.fcs:
            x = fc(x)
        return x


class Factored(nn.Module):
    def __init__(self):
        super().__init__()
        left = nn.Parameter(torch.randn(4, 2))
        right = nn.Parameter(torch.randn(2, 4))
        self.left = left
        self.right = right
        self.factors = left, right

    def forward(self, x):
        left, right = self.factors
        return x @ left @ right


class Indexed(nn.Module):
    def __init__(self):
        super().__init__()
        self.mixers = [nn.Linear(4, 4), nn.Linear(4, 4)]
        for i, mixer in enumerate(self.mixers):
            self.add_module(str(i), mixer)

    def forward(self, x):
        for mixer in self.mixers:
            x = mixer(x)
        return x


torch.manual_seed(0)
net = nn.Sequential(
    Appended(),
    Deep(True),
    Deep(False),
    Tasks(["a", "b"]),
    Twice(),
    Sliced(),
    Numbered(2),
    Factored(),
    Indexed(),
).cuda()
x = torch.randn(8, 4).cuda()
assert torch.allclose(nn.DataParallel(net)(x), net(x), atol=1e-4)
assert len(net.state_dict()) == 32
