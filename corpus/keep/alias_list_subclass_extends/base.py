import torch
import torch.nn as nn


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(4, 4)
        self.b = nn.Linear(4, 4)
        self.stages = [self.a, self.b]

    def forward(self, x):
        for stage in self.stages:
            x = stage(x)
        return x
