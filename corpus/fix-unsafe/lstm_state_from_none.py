"""A batch-first LSTM's state starts as None, and is only handed back."""
import torch
from torch import nn


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, num_layers=2, batch_first=True)
        self.head = nn.Linear(4, 1)

    def forward(self, x, state=None):
        out, state = self.lstm(x, state)
        return self.head(out[:, -1]), state


def last_forecast(model, series):
    state = None
    for window in series.split(2, dim=1):
        forecast, state = model(window, state)
        state = tuple(s.detach() for s in state)
    return forecast


net, series = Forecaster().cuda(), torch.randn(5, 6, 3).cuda()
split = last_forecast(nn.DataParallel(net), series)
assert torch.allclose(split, last_forecast(net, series), atol=1e-4)
