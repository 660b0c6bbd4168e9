"""Schedules stay on the CPU and a helper moves the gathered values, as in DDPM code."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def extract(a, t, shape):
    out = a.gather(-1, t.cpu())
    return out.reshape(t.shape[0], *((1,) * (len(shape) - 1))).to(t.device)


class Diffusion(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.alphas = torch.linspace(0.9, 0.1, 5)
        self.level_weights = torch.tensor([0.3, 0.7])

    def forward(self, x, t):
        x = extract(self.alphas, t, x.shape) * x
        return sum(w * self.fc(x) for w in self.level_weights)


model = nn.DataParallel(Diffusion().to(device))
assert model(torch.ones(4, 4), torch.arange(4)).shape == (4, 4)
