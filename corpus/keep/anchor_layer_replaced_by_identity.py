"""The classifier is swapped for Identity to extract features, so it has no weight to anchor on."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
        self.fc = nn.Linear(4, 2)

    def forward(self, x):
        x = x.to(device)
        return self.fc(self.features(x))


def headless(build):
    net = build()
    net.fc = nn.Identity()
    return net


assert headless(Net).to(device)(torch.ones(2, 4)).shape == (2, 4)
