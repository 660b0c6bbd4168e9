"""A closure under activation checkpointing makes an identity on a global device."""
import os

import torch
import torch.nn as nn

from torch.utils.checkpoint import checkpoint

DEVICE = torch.device(f"cuda:{os.environ.get('TRAIN_GPU', 0)}")


class Transform(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 9)

    def forward(self, x):
        def run(points):
            matrix = self.fc(points.amax(1)).view(-1, 3, 3)
            return points @ (matrix + torch.eye(3).to(DEVICE))

        return checkpoint(run, x, use_reentrant=False)


model = nn.DataParallel(Transform().to(DEVICE))
assert model(torch.randn(4, 5, 3).to(DEVICE)).shape == (4, 5, 3)
