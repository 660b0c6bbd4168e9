"""A recursive helper in another file moves the constants to the replica."""
import torch
import torch.nn as nn
from moving import move

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.stats = {"mean": torch.zeros(4), "std": torch.ones(4)}

    def forward(self, x):
        stats = move(self.stats, x.device)
        extra = move(torch.ones(4), x.device)
        return self.fc((x - stats["mean"]) / stats["std"]) + extra


assert nn.DataParallel(Net().to(device))(torch.ones(4, 4)).shape == (4, 4)
