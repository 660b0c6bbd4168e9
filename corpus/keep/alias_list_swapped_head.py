"""The aliases become a read-only property, but fine-tuning code writes into the list."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(4, 4)
        self.b = nn.Linear(4, 4)
        self.stages = [self.a, self.b]

    def forward(self, x):
        for stage in self.stages:
            x = stage(x)
        return x


def replace_last(layers, new):
    layers[-1] = new


net = Net().to(device)
replace_last(net.stages, nn.Linear(4, 2).to(device))
assert net(torch.ones(3, 4, device=device)).shape == (3, 2)
