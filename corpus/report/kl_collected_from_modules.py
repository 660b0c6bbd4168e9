"""Layers stash a KL term that the loss collects from modules()."""
import torch
import torch.nn as nn


class Variational(nn.Module):
    def __init__(self):
        super().__init__()
        self.mu = nn.Linear(4, 4)
        self.kl = 0

    def forward(self, x):
        mu = self.mu(x)
        self.kl = 0.5 * mu.pow(2).mean()
        return mu + torch.randn_like(mu)


def total_kl(model):
    return sum(m.kl for m in model.modules() if hasattr(m, "kl"))


model = nn.DataParallel(nn.Sequential(Variational(), Variational()).cuda())
model(torch.randn(8, 4).cuda())
assert total_kl(model) > 0
