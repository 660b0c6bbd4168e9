"""The whole batch's size is passed by keyword, to a parameter that is annotated."""
import torch
from torch import nn


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(6, 2)

    def forward(self, maps: torch.Tensor, rows: int, scale: float = 1.0):
        return self.fc(maps.view(rows, -1)) * scale


model = nn.DataParallel(Head().cuda())
maps = torch.randn(4, 2, 3).cuda()
assert model(maps, rows=len(maps), scale=2.0).shape == (4, 2)
