"""The mask helper also serves the CPU collate function, with a plain int."""
import torch
import torch.nn as nn
from masks import causal

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Attn(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 3)

    def forward(self, x):
        return self.fc(x) * causal(x.size(1)).to(device)


assert Attn().to(device)(torch.ones(2, 3, 3, device=device)).shape == (2, 3, 3)
assert causal(3).numpy().sum() == 6
