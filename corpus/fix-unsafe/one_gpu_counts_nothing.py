"""The second GPU gets only padding, so its own mean is NaN."""
import torch
import torch.nn.functional as F
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
    def forward(self, x, y):
        return F.cross_entropy(self.fc(x), y, ignore_index=0)
model = nn.DataParallel(Net().cuda())
x, y = torch.randn(4, 4).cuda(), torch.tensor([1, 2, 0, 0]).cuda()
loss = model(x, y).mean()
loss.backward()
assert torch.allclose(loss, model.module(x, y), atol=1e-5)
assert model.module.fc.weight.grad.isfinite().all()
