"""Layers with no weights can be shared by replicas, and registering them changes what eval() does."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.taps = [nn.Identity(), nn.Dropout(0.5)]
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        for tap in self.taps:
            x = tap(x)
        return self.fc(x)


model = nn.DataParallel(Net().to(device))
assert model(torch.ones(4, 4)).shape == (4, 4)
