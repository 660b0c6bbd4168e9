"""A per-sample condition is stored on the model before the call."""
import torch
import torch.nn as nn


class Film(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def set_condition(self, style):
        self.style = style

    def forward(self, x):
        return self.fc(x) * self.style


model = nn.DataParallel(Film().cuda())
x, style = torch.randn(8, 4).cuda(), torch.randn(8, 4).cuda()
model.module.set_condition(style)
assert model(x).shape == (8, 4)
