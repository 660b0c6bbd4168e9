"""The head names come from a config, and one of them, "type", is an attribute of ModuleDict."""
import torch
import torch.nn as nn
from config import ATTRIBUTES

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Tagger(nn.Module):
    def __init__(self , attributes):
        super().__init__()
        self.heads = {}
        for name, classes in attributes.items():
            self.heads[name] = nn.Linear(4, classes).to(device)

    def forward(self, x):
        return {name: head(x) for name, head in self.heads.items()}


out = Tagger(ATTRIBUTES)(torch.ones(2, 4, device=device))
assert out["type"].shape == (2, 5)
