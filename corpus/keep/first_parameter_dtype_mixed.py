"""The first parameter is the half-precision stem; the float norm is not a stand-in for it."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(4, 4), nn.ReLU()).to(torch.bfloat16)
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        x = x.to(next(self.parameters()).dtype)
        return self.head(self.stem(x).float())


assert Net().to(device)(torch.ones(2, 4, device=device)).shape == (2, 2)
