"""A length regulator pads to each shard's own longest output."""
import torch
import torch.nn as nn


class Regulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 2)

    def forward(self, x, durations):
        rows = [torch.repeat_interleave(h, d, dim=0) for h, d in zip(x, durations)]
        frames = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return self.fc(frames)


model = nn.DataParallel(Regulator().cuda())
durations = torch.tensor([[3, 3], [1, 2], [1, 1], [2, 1]]).cuda()
assert model(torch.randn(4, 2, 3).cuda(), durations).shape == (4, 6, 2)
