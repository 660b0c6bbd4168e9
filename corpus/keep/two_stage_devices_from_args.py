"""The two halves sit on devices that the caller chooses, which here differ."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Stage(nn.Module):
    def __init__(self , device):
        super().__init__()
        self.device = device
        self.fc = nn.Linear(4, 4).to(device)

    def forward(self, x):
        skip = x.relu()
        return self.fc(x.to(self.device)) + skip.to(self.device)


net = nn.Sequential(*[Stage(f"cuda:{i}") for i in range(2)])
assert net(torch.ones(2, 4).cuda()).device.index == 1
