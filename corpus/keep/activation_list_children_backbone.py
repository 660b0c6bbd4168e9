"""Stateless activations in a list work in replicas; registering them shifts children()[:-1]."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 6)
        self.head = nn.Linear(6, 2)
        self.acts = [nn.ReLU(), nn.Tanh()]

    def forward(self, x):
        return self.acts[1](self.head(self.acts[0](self.body(x))))


net = Net().to(device)
assert nn.DataParallel(net)(torch.ones(4, 4)).shape == (4, 2)
backbone = nn.Sequential(*list(net.children())[:-1])
assert backbone(torch.ones(4, 4, device=device)).shape == (4, 6)
