"""A CTC model returns (time, batch, classes), so gather joins along time."""
import torch
import torch.nn as nn


class Crnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(3, 4, 1)
        self.rnn = nn.LSTM(4, 5)
        self.fc = nn.Linear(5, 7)

    def forward(self, x):
        seq = self.conv(x).permute(2, 0, 1)
        out, _ = self.rnn(seq)
        t, b, h = out.size()
        return self.fc(out.reshape(t * b, h)).view(t, b, -1).log_softmax(2)


model = nn.DataParallel(Crnn().cuda())
assert model(torch.randn(8, 3, 6).cuda()).shape == (6, 8, 7)
