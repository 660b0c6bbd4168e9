"""Forward averages over the tokens that are not padding, and the caller takes a plain mean."""
import torch
from torch import nn
class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 3)
    def forward(self, x, y):
        return nn.functional.cross_entropy(self.fc(x).flatten(0, 1), y.flatten(), ignore_index=-1)
torch.manual_seed(0)
net = Tagger().cuda()
x, y = 3 * torch.randn(4, 10, 4).cuda(), torch.randint(3, (4, 10)).cuda()
y[2:, 1:] = -1  # sorted by length, so the second half is mostly padding
loss = nn.DataParallel(net)(x, y).mean()
loss.backward()
assert torch.allclose(loss, net(x, y), atol=1e-5)
