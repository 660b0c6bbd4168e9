"""A square attention mask passed by keyword is split by rows."""
import torch
import torch.nn as nn


class Lm(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

    def forward(self, x, mask=None):
        return self.layer(x, src_mask=mask)


def causal(n):
    return torch.triu(torch.full((n, n), float("-inf")), 1)


model = nn.DataParallel(Lm().cuda())
x = torch.randn(4, 6, 4).cuda()
assert model(x, mask=causal(x.size(1)).cuda()).shape == x.shape
