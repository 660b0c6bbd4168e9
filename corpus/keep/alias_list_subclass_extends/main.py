"""A subclass in another file adds to the alias list, which a property would forget."""
import torch
import torch.nn as nn
from base import Encoder

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Deeper(Encoder):
    def __init__(self):
        super().__init__()
        self.c = nn.Linear(4, 2)
        self.stages += [self.c]


assert Deeper().to(device)(torch.ones(3, 4, device=device)).shape == (3, 2)
assert Encoder().to(device)(torch.ones(3, 4, device=device)).shape == (3, 4)
