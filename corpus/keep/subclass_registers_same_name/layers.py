import torch
import torch.nn as nn


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.ones(4).cuda()

    def forward(self, x):
        return x * self.gain
