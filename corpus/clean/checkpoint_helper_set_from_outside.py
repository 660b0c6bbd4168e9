"""An attribute that is handed a layer is no layer itself. The block moves what it is given."""
import functools

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x, angles):
        return self.fc(x) * angles.to(x.device)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, x):
        return self.recompute(self.block, x.relu(), torch.arange(4.0).cos())


net = Net().cuda()
vars(net).update(recompute=functools.partial(checkpoint, use_reentrant=False))
nn.DataParallel(net)(torch.ones(8, 4).cuda()).sum().backward()
