"""No safe fix: the module is never moved and borrows the GPU on purpose; the patch moves that work to the CPU."""
import torch
from torch import nn

import torch.nn.functional as F

class Bank(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("taps", torch.ones(2, 1, 3))

    def analyse(self, wave):
        out = F.conv1d(wave.cuda(), self.taps.cuda())
        assert out.device.type != "cpu"
        return out.cpu()

    def forward(self, wave):
        return self.analyse(wave)

class Features(nn.Module):
    def __init__(self):
        super().__init__()
        self.bank = Bank()

    def energy(self, wave):
        return self.bank.analyse(wave).sum()

Features().energy(torch.ones(4, 1, 8))
