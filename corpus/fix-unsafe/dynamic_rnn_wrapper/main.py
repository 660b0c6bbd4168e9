"""A helper unpacks to the shard's longest length, through aliased imports."""
import torch
import torch.nn as nn

from rnn import run_packed


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(3, 4, batch_first=True)
        self.out = nn.Linear(4, 2)

    def forward(self, x, lengths):
        return self.out(run_packed(self.gru, x, lengths))


model = nn.DataParallel(Tagger().cuda())
assert model(torch.randn(4, 6, 3).cuda(), torch.tensor([6, 4, 3, 2])).shape == (4, 6, 2)
