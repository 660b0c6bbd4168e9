"""Edges computed in NumPy come back as CPU tensors and are stacked."""
import numpy as np
import torch
import torch.nn as nn


def edges(image):
    return np.abs(np.gradient(image, axis=-1)).astype(np.float32)


class ShapeStream(nn.Module):
    def __init__(self):
        super().__init__()
        self.fuse = nn.Conv2d(2, 1, 1)

    def forward(self, x):
        arrays = [edges(im) for im in x.detach().cpu().numpy()]
        maps = torch.stack(list(map(torch.from_numpy, arrays)))
        return self.fuse(torch.cat((x, maps), dim=1))


model = nn.DataParallel(ShapeStream().cuda())
assert model(torch.randn(4, 1, 4, 4).cuda()).shape == (4, 1, 4, 4)
