"""Another file reads a tensor attribute with NumPy."""
import torch
import torch.nn as nn
from viz import extent


class Rbf(nn.Module):
    def __init__(self):
        super().__init__()
        self.knots = torch.linspace(0, 1, 4)
        self.fc = nn.Linear(4, 1)

    def forward(self, x):
        return self.fc((x - self.knots).pow(2))


net = Rbf()
assert net(torch.rand(3, 1)).shape == (3, 1)
net.cuda()
assert extent(net) == 1.0
