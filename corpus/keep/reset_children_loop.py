"""Each child is reset between folds, and a ModuleList has no reset_parameters()."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.inp = nn.Linear(4, 4)
        self.hops = [nn.Linear(4, 4).to(device) for _ in range(2)]

    def reset_parameters(self):
        for child in self.children():
            child.reset_parameters()
        for hop in self.hops:
            hop.reset_parameters()

    def forward(self, x):
        x = self.inp(x)
        for hop in self.hops:
            x = hop(x)
        return x


net = Net().to(device)
net.reset_parameters()
assert net(torch.ones(2, 4, device=device)).shape == (2, 4)
