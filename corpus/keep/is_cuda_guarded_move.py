"""The tensor is moved whenever the input is on a GPU, by get_device()."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Warp(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        grid = torch.arange(4.0)
        gpu = x.get_device()
        if gpu >= 0:
            grid = grid.cuda(gpu)
        parts = [torch.ones(4), torch.zeros(4)]
        for i in range(len(parts)):
            parts[i] = parts[i].to(x)
        return self.fc(x) + grid + parts[0]


assert nn.DataParallel(Warp().to(device))(torch.ones(4, 4)).shape == (4, 4)
