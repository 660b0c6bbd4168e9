"""A helper's device parameter defaults to cuda:0 and forward omits it."""
import torch
import torch.nn as nn


def one_hot(index, depth, device="cuda:0"):
    out = torch.zeros(index.size(0), depth).to(device)
    return out.scatter_(1, index[:, None], 1.0)


class Quantizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.book = nn.Embedding(6, 3)

    def forward(self, z):
        nearest = torch.cdist(z, self.book.weight).argmin(1)
        return z + (one_hot(nearest, 6) @ self.book.weight - z).detach()


model = nn.DataParallel(Quantizer().cuda())
assert model(torch.randn(8, 3).cuda()).shape == (8, 3)
