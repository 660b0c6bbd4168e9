"""A detection head caches its grid in a list that replicas share."""
import torch
import torch.nn as nn


class Detect(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList([nn.Conv1d(2, 1, 1)])
        self.grid = [torch.zeros(1)] * len(self.convs)

    def forward(self, x):
        out = []
        for i, conv in enumerate(self.convs):
            y = conv(x)
            if self.grid[i].shape[-1] != y.shape[-1]:
                self.grid[i] = torch.arange(y.shape[-1], device=y.device).float()
            out.append(y.sigmoid() + self.grid[i])
        return torch.cat(out, 1)


net = Detect().cuda()
x = torch.randn(4, 2, 5).cuda()
expected = net(x)
assert torch.allclose(nn.DataParallel(net)(x), expected, atol=1e-5)
