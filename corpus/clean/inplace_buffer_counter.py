"""No DPF303: += on a buffer is in place, and replica 0's update survives."""
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 3)
        self.register_buffer("calls", torch.zeros(1, dtype=torch.long))

    def forward(self, x):
        self.calls += 1
        return self.fc(x)

    def count(self):
        return self.calls.item()

net = Net().cuda()
wrapped = nn.DataParallel(net)
for _ in range(3):
    wrapped(torch.ones(4, 3).cuda())
assert net.count() == 3
