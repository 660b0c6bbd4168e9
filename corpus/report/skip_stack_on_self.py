"""Skip features are appended to one list that all replicas share."""
import torch
import torch.nn as nn


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
        self.features = []

    def forward(self, x):
        for stage in self.stages:
            x = stage(x)
            self.features.append(x)
        return x


net = Encoder().cuda()
model = nn.DataParallel(net)
model(torch.randn(8, 4).cuda())
assert [len(f) for f in net.features] == [8, 8]
