"""The timesteps are drawn on the CPU and index a CPU schedule; only the result is moved."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Noiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.alpha_bar = torch.linspace(0.9, 0.1, 5)

    def forward(self, t, x):
        a = self.alpha_bar.gather(0, t.long()).view(-1, 1).to(device)
        return a.sqrt() * x


noiser = Noiser().to(device)
x = torch.ones(4, 4, device=device)
t = torch.randint(5, (4,))
assert noiser(t, x).shape == (4, 4)
