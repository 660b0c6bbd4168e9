"""The generator parallelises its own trunk, and its outer code runs once on the first GPU."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Gen(nn.Module):
    def __init__(self):
        super().__init__()
        self.main = nn.DataParallel(nn.Linear(4, 4))
        self.head = nn.Linear(4, 2)

    def forward(self, z):
        return self.head(self.main(z) + torch.ones(4, device=device))


assert Gen().to(device)(torch.ones(4, 4)).shape == (4, 2)
