"""The table follows the input through a device check, in each replica's own attribute."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Pos(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.table = torch.arange(4.0)

    def sync(self, ref):
        if self.table.device != ref.device:
            self.table = self.table.to(ref.device)

    def forward(self, x):
        self.sync(x)
        return self.fc(x) + self.table


model = nn.DataParallel(Pos().to(device))
for _ in range(2):
    assert model(torch.ones(4, 4)).shape == (4, 4)
