"""A plain write pointer advanced in forward never moves."""
import torch
import torch.nn as nn


class Queue(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 3)
        self.register_buffer("queue", torch.zeros(32, 3))
        self.ptr = 0

    @torch.no_grad()
    def enqueue(self, keys):
        self.queue[self.ptr:self.ptr + len(keys)] = keys
        self.ptr = (self.ptr + len(keys)) % 32

    def forward(self, x):
        keys = self.fc(x)
        self.enqueue(keys)
        return keys


net = Queue().cuda()
nn.DataParallel(net)(torch.randn(8, 4).cuda())
assert net.ptr == 8
