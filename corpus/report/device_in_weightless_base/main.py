"""A base class in a package stores the device; the subclass adds a plain gain."""
import torch
import torch.nn as nn
from zoo import Base


class Policy(Base):
    def __init__(self, cfg):
        super().__init__(cfg)
        self.pi = nn.Linear(5, 2)
        self.limit = torch.tensor(cfg["limit"], device=self.device)

    def head(self, h):
        return self.pi(h).tanh() * self.limit


cfg = {"device": "cuda:0", "limit": [1.0, 2.0]}
model = nn.DataParallel(Policy(cfg)).to(cfg["device"])
assert model(torch.randn(8, 4)).shape == (8, 2)
