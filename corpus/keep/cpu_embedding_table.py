"""A large table stays on the CPU on purpose."""
import torch
import torch.nn as nn


class Rec(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = [nn.Embedding(50, 3)]  # too large for the card
        self.top = nn.Linear(3, 1)

    def forward(self, ids):
        rows = self.table[0](ids.cpu())
        return self.top(rows.to("cuda:0"))


net = Rec().cuda()
assert net(torch.randint(50, (4,)).cuda()).shape == (4, 1)
assert not net.table[0].weight.is_cuda
