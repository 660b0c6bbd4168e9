"""Reductions and elements of CPU tensors are 0-dim and mix legally with the replica's."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.scale = torch.sqrt(torch.FloatTensor([4.0])).squeeze()
        self.mix = torch.distributions.Beta(2.0, 2.0)
        self.sigmas = torch.linspace(1, 2, 3)

    def forward(self, x):
        lam = self.mix.sample()
        lo, hi = torch.tensor([0.1, 0.9])
        y = self.fc(x) / self.scale * lam * self.sigmas[-1]
        return y * (hi - lo) + torch.rand(()) + torch.ones(3).norm()


assert nn.DataParallel(Net().to(device))(torch.ones(4, 4)).shape == (4, 4)
