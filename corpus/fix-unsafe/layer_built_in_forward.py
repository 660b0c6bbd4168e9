"""Forward builds its output layer, from sizes that the constructor knows."""

import torch
from torch import nn


class Tagger(nn.Module):
    def __init__(self, width, tags):
        super().__init__()
        self.width = width
        self.tags = tags
        self.embed = nn.Embedding(9, width)

    def forward(self, ids):
        hidden = self.embed(ids)
        output = nn.Linear(self.width, self.tags).to(hidden.device)
        return output(hidden)


model = nn.DataParallel(Tagger(4, 3)).cuda()
ids = torch.randint(9, (8, 5)).cuda()
assert torch.allclose(model(ids), model(ids))
assert len(list(model.parameters())) == 3
