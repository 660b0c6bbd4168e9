"""The lambda and the comprehension rebind x to ints, and the input is deleted early."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        h = self.fc(x)
        rows = [torch.full((4,), float(x)).to(device) for x in range(2)]
        make = lambda x: torch.ones(x).to(device)
        del x
        return h + sum(rows) + make(4) + torch.ones(4).to(device)


assert Net().to(device)(torch.ones(2, 4, device=device)).shape == (2, 4)
