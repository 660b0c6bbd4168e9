"""The ids stay on the CPU and only index a GPU Parameter."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Factor(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = nn.Parameter(torch.randn(5, 4))

    def forward(self, ids):
        noise = torch.ones(ids.size(0), 4).to(device)
        return self.users[ids] + noise


net = Factor().to(device)
for ids in torch.randperm(4).split(2):
    assert net(ids).shape == (2, 4)
