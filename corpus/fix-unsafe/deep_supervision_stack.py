"""Per-layer predictions are stacked in front of the batch dim."""
import torch
import torch.nn as nn


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        stages = []
        for layer in self.layers:
            x = layer(x).relu()
            stages.append(x)
        return torch.stack(stages)


model = nn.DataParallel(Decoder().cuda())
stages = model(torch.randn(8, 4).cuda())
assert stages[-1].shape == (8, 4)
