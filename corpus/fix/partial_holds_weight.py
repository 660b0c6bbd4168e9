"""functools.partial captures a child's weight on GPU 0."""
import functools

import torch
import torch.nn as nn
import torch.nn.functional as F


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 4)
        self.project = functools.partial(F.linear, weight=self.embed.weight)

    def forward(self, ids):
        return self.project(self.embed(ids).tanh())


model = nn.DataParallel(Tied().cuda())
logits = model(torch.randint(9, (8, 3)).cuda())
assert logits.shape == (8, 3, 9)
