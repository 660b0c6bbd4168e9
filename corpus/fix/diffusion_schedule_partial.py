"""Noise schedule tables are plain tensors read through an extract helper."""
import functools

import numpy as np
import torch
import torch.nn as nn


def extract(table, t, shape):
    return table.gather(-1, t).reshape(t.shape[0], *((1,) * (len(shape) - 1)))


class Diffusion(nn.Module):
    def __init__(self, steps, device):
        super().__init__()
        self.net = nn.Linear(6, 6)
        betas = np.linspace(1e-4, 0.02, steps)
        bar = np.cumprod(1 - betas)
        to_torch = functools.partial(torch.tensor, dtype=torch.float32, device=device)
        self.signal = to_torch(np.sqrt(bar))
        self.noise = to_torch(np.sqrt(1 - bar))

    def forward(self, x, t):
        eps = torch.randn_like(x)
        noisy = extract(self.signal, t, x.shape) * x + extract(self.noise, t, x.shape) * eps
        return (self.net(noisy) - eps).pow(2).mean(1)


model = nn.DataParallel(Diffusion(10, "cuda:0").cuda())
assert model(torch.randn(8, 6).cuda(), torch.randint(10, (8,)).cuda()).shape == (8,)
