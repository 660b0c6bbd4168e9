"""DPF501, also with --assume-wrapped and no wrap: a per-sample NumPy array goes whole to every replica."""
import torch
from torch import nn

class Net(nn.Module):
    def make_mask(self, width, counts):
        mask = torch.zeros(len(counts), width)
        for i, n in enumerate(counts):
            mask[i, :n] = 1
        return mask

    def forward(self, x, counts):
        return x * self.make_mask(x.size(1), counts).to(x.device)

def train(model, data, masked=True):
    counts = data["n"].int().numpy() if masked else None
    return model(data["x"].cuda(), counts)

train(nn.DataParallel(Net()), {"x": torch.ones(4, 3), "n": torch.tensor([1, 2, 3, 1])})
