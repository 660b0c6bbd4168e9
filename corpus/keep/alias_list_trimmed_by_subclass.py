"""A subclass deletes the last stage from the list, which a property would forget."""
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


class Shallow(Net):
    def __init__(self):
        super().__init__()
        del self.stages[-1]


x = torch.ones(2, 4, device=device)
net = Shallow().to(device)
assert torch.equal(net(x), net.a(x))
