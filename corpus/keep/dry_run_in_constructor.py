"""The constructor probes the conv output size on the GPU before the first layer is moved."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(4, 4)
        self.conv = nn.Conv1d(1, 2, 3).to(device)
        width = self.features(torch.zeros(1, 4)).size(1)
        self.fc = nn.Linear(width, 2)

    def features(self, x):
        x = x.to(device)
        return self.conv(x.unsqueeze(1)).flatten(1)

    def forward(self, x):
        return self.fc(self.features(self.embed(x)))


assert Net().to(device)(torch.ones(2, 4, device=device)).shape == (2, 2)
