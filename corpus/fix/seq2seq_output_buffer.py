"""A decoder loop writes into a CPU buffer and starts from a CPU token."""
import torch
import torch.nn as nn


class Speller(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 3)
        self.cell = nn.GRUCell(3, 4)
        self.out = nn.Linear(4, 7)

    def forward(self, state, steps=3):
        scores = torch.zeros(state.size(0), steps, 7)
        token = torch.LongTensor([1] * state.size(0))
        for t in range(steps):
            state = self.cell(self.embed(token), state)
            scores[:, t] = self.out(state)
            token = scores[:, t].argmax(1)
        return scores


model = nn.DataParallel(Speller().cuda())
assert model(torch.randn(8, 4).cuda()).shape == (8, 3, 7)
