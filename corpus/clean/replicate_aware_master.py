"""No DPF203: the class has a replication callback, and only replica 0 calls the bound method (the vendored SyncBatchNorm pattern)."""
import torch
from torch import nn

class Hub:
    def __init__(self, callback):
        self.callback = callback

    def run(self, value):
        return self.callback(value)

class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(3))
        self.hub = Hub(self.record)
        self.rank = None

    def __data_parallel_replicate__(self, ctx, copy_id):
        self.rank = copy_id

    def record(self, mean):
        self.seen = self.seen + mean.detach()

    def forward(self, x):
        if self.rank == 0:
            self.hub.run(x.mean(0))
        return x

class Wrapper(nn.DataParallel):
    def replicate(self, module, device_ids):
        copies = super().replicate(module, device_ids)
        for i, copy in enumerate(copies):
            copy.__data_parallel_replicate__(None, i)
        return copies

norm = Norm().cuda()
Wrapper(norm)(torch.ones(4, 3).cuda())
assert norm.seen.sum().item() == 3
