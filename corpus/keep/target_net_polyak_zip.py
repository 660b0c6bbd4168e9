"""Registering the target copy puts it in parameters(), which the Polyak update zips against."""
import copy
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.q = nn.Linear(4, 1)
        self.target = [copy.deepcopy(self.q).to(device)]

    def forward(self, s, s2):
        with torch.no_grad():
            boot = self.target[0](s2)
        return (self.q(s) - 0.9 * boot).pow(2).mean()

    def polyak(self, tau):
        for p, t in zip(self.parameters(), self.target[0].parameters(), strict=True):
            t.data.lerp_(p.data, tau)


critic = Critic().to(device)
s = torch.randn(4, 4).to(device)
critic(s, s).backward()
critic.polyak(0.1)
assert sum(p.numel() for p in critic.parameters()) == 5
