"""encode() is on the forward path, but inference code calls it directly with CPU data."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.enc = nn.Sequential(nn.Linear(4, 2))
        self.dec = nn.Sequential(nn.Linear(2, 4))

    def embed(self, x):
        flat = x.view(x.size(0), -1)
        return self.enc(flat.to(device))

    def forward(self, x):
        return self.dec(self.embed(x))


vae = VAE().to(device)
assert vae(torch.ones(2, 2, 2, device=device)).shape == (2, 4)
assert vae.embed(torch.ones(2, 2, 2)).shape == (2, 2)
