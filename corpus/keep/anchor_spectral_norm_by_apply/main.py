"""spectral_norm is put on by apply() in another file, so .weight is stale."""
import torch
import torch.nn as nn
from sn import add_sn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Disc(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 1)

    def forward(self, x):
        return self.fc(x.to(device))


disc = Disc()
disc.apply(add_sn)
assert disc.to(device)(torch.ones(2, 4)).shape == (2, 1)
