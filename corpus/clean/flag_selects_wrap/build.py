"""Builder."""
import torch
import torch.nn as nn


def build(parallel=True):
    net = nn.Linear(3, 2).cuda()
    return nn.DataParallel(net) if parallel else net
