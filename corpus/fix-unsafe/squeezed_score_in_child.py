"""A one-wide head is squeezed, and the last batch leaves one sample on a GPU."""
import torch
from torch import nn


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid())

    def forward(self, features):
        return torch.squeeze(self.score(features))


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(3, 4, batch_first=True)
        self.head = Head()

    def forward(self, x):
        return self.head(self.gru(x)[0].mean(1))


model = nn.DataParallel(Critic().cuda())
for x in torch.utils.data.DataLoader(torch.randn(7, 5, 3), batch_size=4):
    assert model(x.cuda()).shape == (len(x),)
