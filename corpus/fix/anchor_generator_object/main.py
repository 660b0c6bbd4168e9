"""Priors built by a plain helper class are kept as a plain attribute."""
import torch
import torch.nn as nn

from anchors import PriorBox


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.loc = nn.Linear(3, 2)
        self.priorbox = PriorBox(5)
        with torch.no_grad():
            self.priors = self.priorbox.make().cuda()

    def forward(self, x):
        offsets = self.loc(x)
        return self.priors[:, :1] + offsets[..., :1] * self.priors[:, 1:]


model = nn.DataParallel(Detector().cuda())
assert model(torch.randn(4, 5, 3).cuda()).shape == (4, 5, 1)
