"""A scoring method is picked from a dict of bound methods."""
import torch
import torch.nn as nn


class Attention(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.w = nn.Linear(4, 4)
        self.score = {"dot": self.dot, "general": self.general}[kind]

    def dot(self, q, k):
        return (q * k).sum(-1)

    def general(self, q, k):
        return (self.w(q) * k).sum(-1)

    def forward(self, q, k):
        return self.score(q, k).softmax(-1)


model = nn.DataParallel(Attention("general").cuda())
q = torch.randn(8, 3, 4).cuda()
assert model(q, q).shape == (8, 3)
