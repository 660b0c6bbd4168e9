"""Time-major tokens and labels, and a loss over the tokens that are not padding."""
import torch
import torch.nn.functional as F
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb = nn.Embedding(10, 4)
        self.rnn = nn.GRU(4, 4)
        self.fc = nn.Linear(4, 10)
        self.loss = nn.CrossEntropyLoss(ignore_index=0)
    def forward(self, x, y):
        out, _ = self.rnn(self.emb(x))
        return self.loss(self.fc(out).view(-1, 10), y.view(-1))
model = nn.DataParallel(Net().cuda())
x, y = torch.randint(10, (5, 3)).cuda(), torch.randint(3, (5, 3)).cuda()
loss = model(x, y)
loss.backward()
assert torch.allclose(loss, model.module(x, y), atol=1e-5)
