"""The wrapper splits dim 1, but the scores have their batch in dim 0."""
import torch
from torch import nn


class Sentiment(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(3, 4)
        self.fc = nn.Linear(4, 2)

    def forward(self, steps):
        return self.fc(self.gru(steps)[0][-1])


net, steps = Sentiment().cuda(), torch.randn(5, 6, 3).cuda()
model = nn.DataParallel(net, dim=1)
assert torch.allclose(model(steps), net(steps), atol=1e-4)
