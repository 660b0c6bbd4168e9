"""Each CPU tensor here has no dims, meets only numbers, or is made only while tracing."""
import torch
from torch import nn


class Window(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.table = nn.Parameter(torch.ones(16))
        self.longest = config["longest"]

    def forward(self, x, window_size):
        index = torch.arange(window_size[0])
        index += window_size[1] - 1
        width = torch.tensor(window_size).min() if torch.jit.is_tracing() else min(window_size)
        span = torch.tensor(min(x.size(-1), self.longest))
        return x.relu() * self.table[index] * width + span


class StopLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.criterion = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(5.0))

    def forward(self, logits):
        return self.criterion(logits, torch.ones_like(logits))


class Net(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.window = Window(config)

    def forward(self, x):
        return StopLoss()(self.window(x, (4, 2))).unsqueeze(0)


net = nn.DataParallel(Net(dict(zip(["longest"], [3]))).cuda())
net(torch.ones(8, 4).cuda()).mean().backward()
