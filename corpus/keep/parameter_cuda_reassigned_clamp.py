"""The temperature is later reassigned with a plain tensor, which a registered Parameter refuses."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Clip(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.temp = nn.Parameter(torch.ones(1) * 5).to(device)

    def forward(self, x):
        return self.fc(x) / self.temp


def anneal(modules):
    for m in modules:
        if hasattr(m, "temp"):
            m.temp = m.temp.detach() * 0.5


net = nn.Sequential(Clip(), nn.ReLU()).to(device)
anneal(net.modules())
assert net(torch.ones(2, 4, device=device)).shape == (2, 4)
assert net[0].temp.item() == 2.5
