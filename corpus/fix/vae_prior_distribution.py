"""A Normal prior pinned to GPU 0 and CPU noise in a static method."""
import torch
import torch.nn as nn
from torch.distributions import Normal
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Vae(nn.Module):
    def __init__(self):
        super().__init__()
        self.enc = nn.Linear(5, 4)
        self.dec = nn.Linear(2, 5)
        self.prior = Normal(torch.zeros(2).to(device), torch.ones(2).to(device))

    @staticmethod
    def draw(mu, logvar):
        eps = torch.FloatTensor(mu.size()).normal_()
        return eps.mul(logvar.mul(0.5).exp()).add_(mu)

    def forward(self, x):
        z = self.draw(*self.enc(x).chunk(2, 1))
        return self.dec(z), self.prior.log_prob(z).sum(1)


model = nn.DataParallel(Vae()).to(device)
out, logp = model(torch.randn(8, 5).to(device))
assert out.shape == (8, 5) and logp.shape == (8,)
