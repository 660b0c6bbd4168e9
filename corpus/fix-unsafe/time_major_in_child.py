"""DPF502: the child reads the batch from dim 1 and feeds a time-major LSTM, so the wrapper splits time."""
import torch
from torch import nn

class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.lift = nn.Linear(2, 3)
        self.rnn = nn.LSTM(3, 3)

    def forward(self, track):
        batch = track.size(1)
        steps = self.lift(track.view(-1, 2)).view(-1, batch, 3)
        _, state = self.rnn(steps)
        return state[0]

class Judge(nn.Module):
    def __init__(self):
        super().__init__()
        self.reader = Reader()
        self.out = nn.Linear(3, 1)

    def forward(self, track):
        return self.out(self.reader(track).squeeze())

net = Judge().cuda()
track = torch.ones(6, 4, 2).cuda()
assert nn.DataParallel(net)(track).shape == net(track).shape
