"""The EMA averages every buffer, so a new integer buffer makes it raise."""
import copy
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.register_buffer("mean", torch.zeros(4))
        self.steps = torch.arange(4).to(device)

    def forward(self, x):
        return self.fc(x - self.mean) + self.steps


net = Net().to(device)
ema = copy.deepcopy(net)
with torch.no_grad():
    for e, b in zip(ema.buffers(), net.buffers()):
        e.mul_(0.99).add_(b, alpha=0.01)
assert ema(torch.ones(2, 4, device=device)).shape == (2, 4)
