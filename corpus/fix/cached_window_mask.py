"""A memoised mask builder hands every replica the same GPU 0 tensor."""
import functools

import torch
import torch.nn as nn

@functools.lru_cache(maxsize=None)


def band_mask(n, width):
    i = torch.arange(n)
    return ((i[:, None] - i[None]).abs() > width).cuda()


class LocalAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qk = nn.Linear(4, 4)

    def forward(self, x):
        scores = self.qk(x) @ x.transpose(1, 2)
        return scores.masked_fill(band_mask(x.size(1), 1), -1e9).softmax(-1) @ x


net = LocalAttention().cuda()
x = torch.randn(4, 5, 4).cuda()
expected = net(x)
assert torch.allclose(nn.DataParallel(net)(x), expected, atol=1e-5)
