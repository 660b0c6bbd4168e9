"""A base class copies argparse options onto self and allocates on self.device."""
import argparse

import torch
import torch.nn as nn

from base import BaseModel


class Spiking(BaseModel):
    def __init__(self, args):
        super().__init__(args)
        self.fc = nn.Linear(3, self.hidden)

    def forward(self, x):
        potential = self.zeros(x.size(0), self.hidden)
        for _ in range(3):
            potential = 0.5 * potential + self.fc(x)
        return potential


parser = argparse.ArgumentParser()
parser.add_argument("--device", default="cuda:0")
parser.add_argument("--hidden", type=int, default=4)
args = parser.parse_args([])
model = nn.DataParallel(Spiking(args).to(args.device))
assert model(torch.randn(8, 3).to(args.device)).shape == (8, 4)
