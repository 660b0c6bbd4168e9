"""The list is flattened by an isinstance(list) helper, which a ModuleList does not satisfy."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def as_list(value):
    return value if isinstance(value, (list, tuple)) else [value]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = [nn.Linear(4, 4).to(device), nn.Linear(4, 4).to(device)]

    def forward(self, x):
        return sum(branch(x) for branch in as_list(self.branches))


assert Net()(torch.ones(2, 4, device=device)).shape == (2, 4)
