"""The table must stay float64 while the model is cast with .to(device, dtype)."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def place(net, precision):
    return net.to(device=device, dtype=getattr(torch, precision))


class Phase(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.freq = torch.tensor([1e-3, 1.001, 10.01, 100.1], dtype=torch.float64, device=device)

    def forward(self, x):
        return self.fc(x).double() * self.freq


net = place(Phase(), "bfloat16")
net(torch.ones(2, 4, device=device, dtype=torch.bfloat16))
assert net.freq[1].item() == 1.001
