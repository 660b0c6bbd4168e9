"""A solver that wraps only sometimes calls a custom method on its model."""
import torch
import torch.nn as nn

from solver import Solver


class Auto(nn.Module):
    def __init__(self):
        super().__init__()
        self.latent = 2
        self.enc, self.dec = nn.Linear(5, 2), nn.Linear(2, 5)

    def sample(self, z):
        return self.dec(z)

    def forward(self, x):
        return self.dec(self.enc(x))


for multi in (False, True):
    solver = Solver(Auto(), multi)
    solver.step(torch.randn(8, 5).cuda()).backward()
    assert solver.preview(3).shape == (3, 5)
