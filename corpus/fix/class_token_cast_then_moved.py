"""A class token stops being a Parameter after .float().to(device)."""
import torch
import torch.nn as nn

device = torch.device("cuda:0")


class Vit(nn.Module):
    def __init__(self):
        super().__init__()
        self.patch = nn.Linear(3, 4)
        self.cls = nn.Parameter(torch.zeros(1, 1, 4)).float().to(device)

    def forward(self, x):
        x = self.patch(x)
        return torch.cat([self.cls.expand(len(x), -1, -1), x], 1).mean(1)


net = Vit().to(device)
assert nn.DataParallel(net)(torch.randn(4, 5, 3).to(device)).shape == (4, 4)
assert "cls" in dict(net.named_parameters())
