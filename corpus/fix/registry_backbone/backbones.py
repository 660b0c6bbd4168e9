"""Backbones."""
import torch
import torch.nn as nn

from registry import register


@register


class EdgeNet(nn.Module):
    def __init__(self, k, device):
        super().__init__()
        self.k, self.device = k, device
        self.fc = nn.Linear(3, 2)

    def forward(self, points):
        b, n, c = points.shape
        idx = torch.cdist(points, points).topk(self.k, largest=False).indices
        idx = idx + torch.arange(b, device=self.device).view(-1, 1, 1) * n
        return self.fc(points.reshape(b * n, c)[idx].mean(2))
