import torch.nn as nn
from torch.nn.utils import spectral_norm


def add_sn(m):
    if isinstance(m, (nn.Linear, nn.Conv2d)):
        spectral_norm(m)
