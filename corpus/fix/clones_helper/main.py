"""A clones() helper returns a plain list of deep copies."""
import torch
import torch.nn as nn

from layers import Attention

net = nn.Sequential(nn.Linear(3, 4), Attention(4)).cuda()
assert nn.DataParallel(net)(torch.randn(4, 5, 3).cuda()).shape == (4, 5, 4)
assert len(list(net.parameters())) == 10
