"""An hourglass keeps a list of lists of layers."""
import torch
import torch.nn as nn


class Hourglass(nn.Module):
    def __init__(self, depth=2):
        super().__init__()
        self.levels = []
        for _ in range(depth):
            row = []
            for _ in range(2):
                row.append(nn.Conv1d(3, 3, 1).cuda())
            self.levels.append(row)
        self.out = nn.Conv1d(3, 1, 1)

    def forward(self, x):
        for row in self.levels:
            x = row[0](x) + row[1](x).relu()
        return self.out(x)


net = Hourglass().cuda()
assert nn.DataParallel(net)(torch.randn(4, 3, 5).cuda()).shape == (4, 1, 5)
assert len(list(net.parameters())) == 10
