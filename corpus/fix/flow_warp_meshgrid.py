"""An optical-flow warp builds its base grid from CPU meshgrid outputs."""
import torch
import torch.nn as nn
import torch.nn.functional as F


class Warp(nn.Module):
    def __init__(self):
        super().__init__()
        self.flow = nn.Conv2d(6, 2, 3, padding=1)

    def forward(self, first, second):
        flow = self.flow(torch.cat((first, second), 1))
        h, w = flow.shape[-2:]
        ys, xs = torch.meshgrid([torch.linspace(-1, 1, n) for n in (h, w)], indexing="ij")
        gx = xs + flow[:, 0]
        gy = ys + flow[:, 1]
        return F.grid_sample(second, torch.stack([gx, gy], -1), align_corners=True)


model = nn.DataParallel(Warp()).cuda()
a = torch.randn(4, 3, 5, 5).cuda()
assert model(a, a).shape == a.shape
