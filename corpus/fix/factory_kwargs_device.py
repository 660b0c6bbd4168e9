"""Device and dtype are kept in a factory_kwargs dict that forward reuses."""
import torch
import torch.nn as nn


class StateSpace(nn.Module):
    def __init__(self, width, device=None, dtype=None):
        super().__init__()
        self.factory_kwargs = {"device": device, "dtype": dtype}
        self.inp = nn.Linear(width, width, **self.factory_kwargs)

    def forward(self, x):
        state = torch.zeros(x.size(0), x.size(2), **self.factory_kwargs)
        for t in range(x.size(1)):
            state = 0.9 * state + self.inp(x[:, t])
        return state


model = nn.DataParallel(StateSpace(3, device="cuda:0"))
assert model(torch.randn(8, 4, 3).cuda()).shape == (8, 3)
