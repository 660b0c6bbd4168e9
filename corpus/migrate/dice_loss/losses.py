import torch
from torch import nn


class SoftDice(nn.Module):
    def forward(self, logits, target, smooth=1.0):
        p = torch.sigmoid(logits).view(-1)
        t = target.view(-1)
        inter = (p * t).sum()
        return 1 - (2.0 * inter + smooth) / (p.sum() + t.sum() + smooth)


def masked_l1(a, b, mask):
    return torch.sum((a - b).abs() * mask) / mask.sum().clamp(min=1)
