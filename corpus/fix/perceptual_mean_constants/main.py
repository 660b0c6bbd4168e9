"""Module-level tensors from another file normalise the input."""
import torch
import torch.nn as nn

import constants as C


class Features(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 2, 1)

    def forward(self, image):
        return self.conv((image - C.MEAN) / C.STD)


model = nn.DataParallel(Features().to(C.DEVICE))
assert model(torch.rand(4, 3, 2, 2).to(C.DEVICE)).shape == (4, 2, 2, 2)
