"""Factories inside `with torch.device(...)` are already on the replica's device."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        with torch.device(x.device):
            ramp = torch.arange(4.0)
        return self.fc(x) + ramp


assert nn.DataParallel(Net().to(device))(torch.ones(4, 4)).shape == (4, 4)
