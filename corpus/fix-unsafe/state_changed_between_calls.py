"""A helper resets one layer of the state, so it needs the layers first."""
import torch
import torch.nn.functional as F
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(4, 4, 2, batch_first=True)
    def forward(self, x, h):
        out, h = self.rnn(x, h)
        return out, h
def top_only(h):
    return torch.stack([torch.zeros_like(h[0]), h[1]])
model = nn.DataParallel(Net().cuda())
h = torch.zeros(2, 2, 4).cuda()
expected = torch.zeros(2, 2, 4).cuda()
for _ in range(2):
    x = torch.randn(2, 3, 4).cuda()
    out, h = model(x, h)
    h = top_only(h)
    whole, expected = model.module.rnn(x, expected)
    expected = top_only(expected)
    assert torch.allclose(out, whole, atol=1e-5)
