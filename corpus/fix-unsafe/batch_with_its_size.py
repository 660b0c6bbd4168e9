"""A batch object also holds its size, and forward reshapes by that."""
import torch
import torch.nn.functional as F
from torch import nn
class Batch:
    def __init__(self, x):
        self.x = x.cuda()
        self.batch_size = len(x)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
    def forward(self, batch):
        return self.fc(batch.x).view(batch.batch_size, -1)
model = nn.DataParallel(Net().cuda())
assert model(Batch(torch.randn(4, 2, 4))).shape == (4, 8)
