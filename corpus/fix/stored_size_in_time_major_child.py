"""A child is given the batch in dim 1, and loops over the stored size."""
import torch
from torch import nn


class Memory(nn.Module):
    def __init__(self, batch_size):
        super().__init__()
        self.batch_size = batch_size
        self.gru = nn.GRU(3, 4)

    def start(self):
        return self.gru.weight_hh_l0.new_zeros(1, self.batch_size, 4)

    def forward(self, steps):
        steps, _ = self.gru(steps.relu(), self.start())
        return torch.stack([steps[-1, i] for i in range(self.batch_size)])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory = Memory(6)

    def forward(self, x):
        return self.memory(x.transpose(0, 1))


net, x = Net().cuda(), torch.randn(6, 5, 3).cuda()
assert torch.allclose(nn.DataParallel(net)(x), net(x), atol=1e-4)
