"""A batch object also holds the whole batch's count, which divides a summed loss."""
import torch
import torch.nn.functional as F
from torch import nn
class Batch:
    def __init__(self, x, y):
        self.x = x.cuda()
        self.y = y.cuda()
        self.ntokens = (self.y != 0).sum()
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
    def forward(self, batch):
        return F.cross_entropy(self.fc(batch.x), batch.y, reduction="sum") / batch.ntokens
model = nn.DataParallel(Net().cuda())
x, y = torch.randn(5, 4), torch.tensor([1, 2, 3, 0, 1])
loss = model(Batch(x, y))
loss.backward()
whole = F.cross_entropy(model.module.fc(x.cuda()), y.cuda(), reduction="sum") / 4
assert torch.allclose(loss, whole, atol=1e-5)
