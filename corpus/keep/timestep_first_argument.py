"""An ODE solver passes a 0-dim CPU time first, which mixes legally but is no anchor."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(5, 4), nn.Tanh())

    def forward(self, t, y):
        tt = torch.ones(y.size(0), 1).to(device) * t.float()
        return self.net(torch.cat([y, tt], 1))


def euler(f, y, times):
    for t in times:
        y = y + 0.1 * f(t, y)
    return y


assert euler(Field().to(device), torch.ones(2, 4, device=device), torch.linspace(0, 1, 3)).shape == (2, 4)
