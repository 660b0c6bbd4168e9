"""A stored Normal has its loc and scale moved to GPU 0 by hand."""
import torch
import torch.nn as nn


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.mu = nn.Linear(6, 2)
        self.log_sigma = nn.Linear(6, 2)
        self.N = torch.distributions.Normal(0, 1)
        self.N.loc = self.N.loc.cuda()
        self.N.scale = self.N.scale.cuda()

    def forward(self, x):
        mu = self.mu(x)
        return mu + self.log_sigma(x).exp() * self.N.sample(mu.shape)


model = nn.DataParallel(Encoder().cuda())
assert model(torch.randn(8, 6).cuda()).shape == (8, 2)
