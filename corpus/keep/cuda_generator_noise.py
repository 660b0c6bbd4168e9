"""The noise uses a generator of one device and a legacy type that also casts."""
import numpy as np
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.gen = torch.Generator().manual_seed(3)

    def forward(self, x):
        eps = torch.randn(x.shape, generator=self.gen).to(device)
        keep = torch.cuda.FloatTensor(np.ones(4))
        idx = torch.cuda.LongTensor([0.0, 1.0])
        fill = torch.cuda.FloatTensor(x.size()).normal_()
        return (self.fc(x + eps + fill) * keep)[:, idx]


out = Noisy().to(device)(torch.ones(2, 4, device=device))
assert out.shape == (2, 2) and out.dtype == torch.float32
print(out.tolist())
