"""The listify helper also gets ints, so it must not be rewritten for a ModuleList."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def as_list(value):
    return value if isinstance(value, (list, tuple)) else [value]


class Net(nn.Module):
    def __init__(self , widths):
        super().__init__()
        self.branches = [nn.Linear(4, w).to(device) for w in as_list(widths)]

    def forward(self, x):
        return torch.cat([branch(x) for branch in as_list(self.branches)], 1)


x = torch.ones(2, 4, device=device)
assert Net([2, 3])(x).shape == (2, 5)
assert Net(3)(x).shape == (2, 3)
