""".type(torch.FloatTensor) drags a mask to the CPU."""
import torch
import torch.nn as nn


class Pool(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 4)

    def forward(self, ids):
        mask = (ids > 0).type(torch.FloatTensor).unsqueeze(2)
        summed = (self.embed(ids) * mask).sum(1)
        return summed / mask.sum(1).clamp(min=1)


model = nn.DataParallel(Pool().cuda())
assert model(torch.randint(9, (8, 5)).cuda()).shape == (8, 4)
