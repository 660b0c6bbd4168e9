"""The loader's CPU batch is normalised with CPU statistics before forward uploads it."""
import torch
import torch.nn as nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = torch.tensor([0.4, 0.5, 0.6])
        self.fc = nn.Linear(3, 2)

    def forward(self, x):
        x = x - self.mean
        return self.fc(x.cuda())


net = Net().cuda()
for batch in DataLoader(torch.ones(4, 3), 2):
    assert net(batch).shape == (2, 2)
